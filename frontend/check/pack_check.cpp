#include "frontend/check/pack_check.hpp"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "frontend/check/exports.hpp"
#include "frontend/check/op_check.hpp"
#include "frontend/check/region_check.hpp"
#include "tenon/regions.h"
#include "tenon/support/files.hpp"
#include "tenon/support/threads.hpp"

namespace tenon::checking {
namespace {

constexpr const char* needs_example = "no input that was tried reaches it; add an example";
constexpr const char* never_ran = "no input that was tried runs it; add an example";

/// A record that the child writes is one of these, and a text that ends in NUL.
enum class Record : char {
  pack = 'p',
  op = 'o',
  trying = 't',
  fault = 'f',
  note = 'n',
  part = 'h',
  reason = 'r',
  checked = 'c',
  end = 'e'
};

/// A file without a name, which a child fills and its parent then reads.
class SharedFile {
 public:
  SharedFile() { require(descriptor >= 0, "cannot make a temporary file: ", std::strerror(errno)); }
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile() { close(descriptor); }

  std::string read() const { return std::string(MappedFile(text("/proc/self/fd/", descriptor)).bytes); }

  const int descriptor = memfd_create("tenon", MFD_CLOEXEC);
};

/// Compiled regions are cached here, since those of the user's may be from an earlier build of the pack.
class TemporaryFolder {
 public:
  TemporaryFolder() { require(mkdtemp(path.data()) != nullptr, "cannot make '", path, "': ", std::strerror(errno)); }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::string path = std::filesystem::temp_directory_path() / "tenon-check-XXXXXX";
};

class Child : public Findings {
 public:
  Child(int descriptor, const Request& request) : descriptor_(descriptor), request_(request) {}

  /// Checks the ops from the one numbered `first` on.
  void run(const SessionOptions& options, size_t first, const std::string& cache) {
    trying("loading it");
    const Catalog catalog = list_packs(options);
    const PackInfo& pack = catalog.packs.front();
    require(pack.refusal.empty(), pack.refusal);
    write(Record::pack, text(pack.name, " ", pack.version, ", for version ", TENON_ABI_MAJOR, ".", pack.needed_minor,
                             " of the pack interface"));
    if (first == 0) check_exports(request_.file);
    if (!report_notes(catalog, first == 0)) return;

    Subject subject{pack, catalog, Workbench(options), Workbench(options, pack.name)};
    subject.is_quick = request_.is_quick;
    const std::optional<std::string> region_device = subject.on_cpu.device_of_regions(pack.name);
    if (region_device) setenv("XDG_CACHE_HOME", cache.c_str(), 1);
    const std::set<const OpInfo*> own = list_parts(subject, options);
    ignore_grains();
    size_t number = 0;
    for (const auto& [name, versions] : catalog.ops) {
      for (const auto& [since, op] : versions) {
        const bool may_reach_device = !subject.on_devices.empty() && since == versions.rbegin()->first;
        if (number++ < first || !is_chosen(op) || !(own.contains(&op) || may_reach_device)) continue;
        write(Record::op, text(number));
        check_op(subject, op, !own.contains(&op), *this);
      }
    }
    if (!region_device || first > number) return;
    write(Record::op, text(number + 1));
    check_region_compiler(subject, options, *region_device);
  }

  void write(Record record, const std::string& words) const {
    const std::string bytes = static_cast<char>(record) + words;
    if (::write(descriptor_, bytes.c_str(), std::strlen(bytes.c_str()) + 1) < 0) _exit(1);
  }

  void trying(const std::string& what) override {
    alarm(request_.seconds);
    write(Record::trying, what);
  }
  void fault(const std::string& message) override { write(Record::fault, message); }
  void has_part(const std::string& part, const std::string& why_unchecked) override {
    write(Record::part, part);
    write(Record::reason, why_unchecked);
  }
  void checked(const std::string& part) override {
    if (reported_.insert(part).second) write(Record::checked, part);
  }

 private:
  bool is_chosen(const Schema& op) const {
    return request_.op.empty() || request_.op == op.op_type || request_.op == op.name();
  }

  /// What the registry says of the pack. False if that is not used at all.
  bool report_notes(const Catalog& catalog, bool is_first) {
    const std::string named = "pack " + catalog.packs.front().name + " ";
    bool is_used = true;
    for (const std::string& note : catalog.notes) {
      if (!is_first || (note + " ").find(named) == std::string::npos) continue;
      const bool is_unused = note.starts_with(named + "is not used");
      const bool is_idle = note.starts_with(named) && note.ends_with("which no pack defines");
      write(is_unused || is_idle ? Record::fault : Record::note, note);
      is_used = is_used && !is_unused;
    }
    return is_used;
  }

  void check_region_compiler(const Subject& subject, SessionOptions options, const std::string& device) {
    options.device = device;
    trying("opening " + device);
    std::optional<Workbench> bench;
    try {
      bench.emplace(options);
    } catch (const Error& error) {
      return has_part(regions_part, error.what());
    }
    has_part(regions_part, request_.op.empty() ? never_ran : "it claims no such node");
    check_regions(
        subject, *bench, [&](const Schema& op) { return is_chosen(op); }, *this);
  }

  void check_exports(const std::filesystem::path& file) {
    constexpr size_t most_named = 3;
    const std::string part = "the exported symbols";
    has_part(part, "the file has no section headers");
    std::optional<std::vector<std::string>> symbols = exported_symbols(file);
    if (!symbols) return;
    checked(part);
    const size_t others = symbols->size() - std::erase(*symbols, "tenon_pack_entry");
    symbols->resize(std::min(others, most_named));
    if (others == 0) return;
    fault(text("it exports ", others, " symbols beside tenon_pack_entry, such as ", join(*symbols),
               "; another pack's may take their place. Build it with tenon_add_pack()"));
  }

  /// Opens the devices that the pack has kernels for, and gives the ops that it has CPU code or examples for.
  std::set<const OpInfo*> list_parts(Subject& subject, SessionOptions options) {
    const PackInfo& pack = subject.pack;
    const bool compiles = subject.on_cpu.device_of_regions(pack.name).has_value();
    require(std::ranges::any_of(pack.ops, [&](const OpInfo& op) { return is_chosen(op); }) || request_.op.empty() ||
                compiles,
            "the pack has no op '", request_.op, "'");
    std::map<std::string, std::string> reasons = {{"cpu", never_ran}};
    std::set<const OpInfo*> own;
    for (const OpInfo& given : pack.ops) {
      if (!is_chosen(given)) continue;
      const OpInfo* op = subject.catalog.find(given.name(), given.since);
      if (op == nullptr) continue;
      if (given.is_defined || !given.examples.empty()) own.insert(op);
      for (const KernelInfo& kernel : given.kernels) {
        if (reasons.emplace(kernel.device, never_ran).second) {
          try {
            options.device = kernel.device;
            subject.on_devices.emplace_back(options);
          } catch (const Error& error) {
            reasons[kernel.device] = error.what();
          }
        }
        if (kernel.device == "cpu") own.insert(op);
        const bool is_present = reasons[kernel.device] == never_ran;
        has_part(is_present ? kernel_part(*op, kernel) : "the kernels for " + kernel.device, reasons[kernel.device]);
      }
      const bool is_surrogate = op->has(TENON_OP_SURROGATE_GRADIENT);
      if (!given.gradient_pack.empty())
        has_part(gradient_part(*op), is_surrogate ? "it is a surrogate" : needs_example);
      if (!given.expansion_pack.empty()) has_part(expansion_part(*op), needs_example);
      if (!given.gradient_pack.empty() || !given.expansion_pack.empty()) own.insert(op);
    }
    if (!request_.op.empty()) return own;
    for (const std::string& name : pack.rewrites) has_part(rewrite_part(name), needs_example);
    for (const std::string& name : pack.services) {
      if (name != TENON_REGION_COMPILER) has_part("the service '" + name + "'", "only its users know what it means");
    }
    return own;
  }

  int descriptor_;
  const Request& request_;
  std::set<std::string> reported_;
};

std::string describe_end(int status, unsigned seconds) {
  if (!WIFSIGNALED(status)) return text("it ends the process with status ", WEXITSTATUS(status));
  if (WTERMSIG(status) == SIGALRM) return text("it does not finish in ", seconds, " seconds");
  return text("it crashes: ", strsignal(WTERMSIG(status)));
}

/// Adds a child's findings to the report. Gives the op to go on from if the child died, and otherwise 0.
size_t run_child(const Request& request, const SessionOptions& options, size_t first, Report& report) {
  const SharedFile records;
  const SharedFile output;
  const TemporaryFolder cache;
  std::fflush(nullptr);
  const pid_t process = fork();
  require(process >= 0, "cannot start a process: ", std::strerror(errno));
  if (process == 0) {
    dup2(output.descriptor, STDOUT_FILENO);
    dup2(output.descriptor, STDERR_FILENO);
    Child child(records.descriptor, request);
    try {
      child.run(options, first, cache.path);
    } catch (const std::exception& error) {
      child.fault(error.what());
    }
    child.write(Record::end, "");
    _exit(0);
  }
  int status = 0;
  waitpid(process, &status, 0);

  size_t next = 0;
  std::string trying;
  std::string part;
  const std::string bytes = records.read();
  for (size_t at = 0; at < bytes.size(); at += std::strlen(&bytes[at]) + 1) {
    const std::string words = &bytes[at + 1];
    switch (static_cast<Record>(bytes[at])) {
      case Record::pack: report.pack = words; break;
      case Record::op: next = std::stoul(words); break;
      case Record::trying: trying = words; break;
      case Record::fault: report.faults.push_back(text(trying, ": ", words)); break;
      case Record::note: report.notes.push_back(words); break;
      case Record::part: part = words; break;
      case Record::reason: report.unchecked[part] = words; break;
      case Record::checked: report.checked.insert(words); break;
      case Record::end: return 0;
    }
  }
  constexpr size_t most_shown = 4000;
  const std::string printed = output.read();
  report.faults.push_back(text(trying, ": ", describe_end(status, request.seconds),
                               printed.empty() ? "" : ", having printed:\n",
                               printed.substr(printed.size() - std::min(printed.size(), most_shown))));
  return next;
}

}  // namespace

Report check_pack(const Request& request, SessionOptions options) {
  const std::filesystem::path& file = request.file;
  require(std::filesystem::is_regular_file(file), "'", file.string(), "' is not a file");
  options.plugins.insert(options.plugins.begin(), file);
  options.device = "cpu";
  options.allow_fallback = true;
  Report report;
  size_t next = 0;
  do {
    next = run_child(request, options, next, report);
  } while (next != 0);
  // What was checked may also be another pack's, such as the gradient of an op that this one extends.
  std::erase_if(report.checked, [&](const std::string& part) { return report.unchecked.erase(part) == 0; });
  // After a fault, the rest of that op's samples were not tried.
  if (!report.faults.empty()) return report;
  for (const auto& [part, reason] : report.unchecked) {
    if (reason == never_ran) report.faults.push_back(part + " was never run; add an example that reaches it");
  }
  return report;
}

}  // namespace tenon::checking
