#include "core/packs/loader.hpp"

#include <link.h>

#include <boost/dll/runtime_symbol_info.hpp>
#include <boost/dll/shared_library.hpp>
#include <csignal>
#include <cstring>
#include <mutex>
#include <set>
#include <sstream>

#include "core/packs/host.hpp"
#include "tenon/packs.hpp"
#include "tenon/support/files.hpp"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

namespace fs = std::filesystem;

/// dlopen raises SIGBUS on a library whose segments reach past the end of its file.
void check_whole(const fs::path& file) {
  const MappedFile mapped(file);
  const auto covers = [&](uint64_t offset, uint64_t length) {
    require(offset <= mapped.bytes.size() && length <= mapped.bytes.size() - offset,
            "the file is cut short, perhaps still being copied");
  };
  require(mapped.bytes.starts_with(ELFMAG), "the file is not a shared library");
  ElfW(Ehdr) header;
  covers(0, sizeof header);
  std::memcpy(&header, mapped.bytes.data(), sizeof header);
  covers(header.e_phoff, header.e_phnum * sizeof(ElfW(Phdr)));
  for (size_t i = 0; i < header.e_phnum; ++i) {
    ElfW(Phdr) segment;
    std::memcpy(&segment, mapped.bytes.data() + header.e_phoff + i * sizeof segment, sizeof segment);
    covers(segment.p_offset, segment.p_filesz);
  }
}

/// Checks a schema, and gives each parameter its type variable's types.
void complete_schema(OpEntry& op) {
  for (std::vector<Parameter>* parameters : {&op.inputs, &op.outputs}) {
    for (Parameter& parameter : *parameters) {
      require(!parameter.has(TENON_PARAM_VARIADIC) || &parameter == &parameters->back(), "its parameter '",
              parameter.name, "' is variadic but not the last");
      if (parameter.type_variable.empty()) continue;
      const auto variable = std::find_if(op.type_variables.begin(), op.type_variables.end(),
                                         [&](const auto& entry) { return entry.first == parameter.type_variable; });
      require(variable != op.type_variables.end(), "its parameter '", parameter.name, "' has the type '",
              parameter.type_variable, "', which it does not declare");
      parameter.types = variable->second;
    }
  }
  require(op.kernels.empty() || op.shape_rule || op.rules[TENON_RULE_EXPANSION],
          "it has a kernel but no shape rule or expansion");
}

void check_ops(LoadedPack& pack) {
  std::set<std::pair<std::string, int>> defined;
  for (OpEntry& op : pack.ops) {
    if (!op.defined) continue;
    const std::string name = op.name();
    try {
      require(op.since > 0 && !op.op_type.empty(), "it needs a name and a positive version");
      require(defined.emplace(name, op.since).second, "it is defined twice");
      complete_schema(op);
    } catch (const Error& error) {
      fail("op ", name, "-", op.since, ": ", error.what());
    }
  }
}

/// Judges what a pack's entry has registered.
void accept(LoadedPack& pack, TenonStatus status) {
  require(pack.refusal.empty(), pack.refusal);
  check(status);
  require(!pack.name.empty(), "it does not describe itself");
  check_ops(pack);
}

void load(LoadedPack& pack) {
  check_whole(pack.file);
  // Lazy binding would end the process at the first use of a missing symbol.
  const auto mode = boost::dll::load_mode::rtld_now | boost::dll::load_mode::rtld_local;
  static auto* const libraries = new std::deque<boost::dll::shared_library>;
  std::error_code failure;
  // UCX, which Open MPI 5 links, takes SIGHUP as it is loaded. That would undo nohup, and the program's own handler.
  struct sigaction on_hangup = {};
  ::sigaction(SIGHUP, nullptr, &on_hangup);
  const boost::dll::shared_library& library = libraries->emplace_back(pack.file, mode, failure);
  ::sigaction(SIGHUP, &on_hangup, nullptr);
  if (failure) {
    const char* reason = dlerror();
    fail(reason != nullptr ? reason : failure.message());
  }
  require(library.has("tenon_pack_entry"), "it does not export tenon_pack_entry");
  accept(pack, library.get<decltype(tenon_pack_entry)>("tenon_pack_entry")(&host(), &pack));
}

/// `resolved` is the file's path without links.
const LoadedPack* load_once(const fs::path& file, const fs::path& resolved) {
  static std::mutex mutex;
  static auto* const loaded = new std::map<fs::path, LoadedPack>;
  const std::lock_guard lock(mutex);
  const auto [slot, is_new] = loaded->try_emplace(resolved);
  LoadedPack& pack = slot->second;
  if (!is_new) return &pack;
  pack.file = slot->first;
  try {
    load(pack);
  } catch (const Error& error) {
    pack = {.file = pack.file, .name = pack.name, .version = pack.version, .refusal = error.what()};
    log::warning(text("the pack '", file.string(), "' is refused: ", pack.refusal));
  }
  return &pack;
}

std::vector<fs::path> packaged_packs;

std::mutex registered_mutex;
/// The newest first. Sessions may use them until the process ends.
auto& registered_packs = *new std::deque<std::unique_ptr<LoadedPack>>;

fs::path library_folder() { return boost::dll::symbol_location(load_packs).parent_path(); }

/// What every session searches.
std::vector<fs::path> search_path() {
  std::vector<fs::path> places;
  const char* variable = std::getenv("TENON_PLUGIN_PATH");
  std::istringstream entries(variable != nullptr ? variable : "");
  for (std::string entry; std::getline(entries, entry, ':');) places.emplace_back(entry);
  places.insert(places.end(), packaged_packs.begin(), packaged_packs.end());
  places.push_back(library_folder() / "tenon" / "plugins");
  return places;
}

/// `place` is a folder or a file.
void add_packs_in(const fs::path& place, std::vector<const LoadedPack*>& packs) {
  std::error_code unreadable;
  // Every session and every model asks, so links are followed once for the folder, and not for each file.
  const fs::path resolved_place = fs::canonical(place, unreadable);
  std::map<fs::path, fs::path> files;
  if (fs::is_regular_file(place, unreadable)) files[place] = resolved_place;
  for (const fs::directory_entry& entry : fs::directory_iterator(place, unreadable)) {
    const fs::path& file = entry.path();
    if (file.extension() != ".so") continue;
    files[file] = entry.is_symlink() ? fs::weakly_canonical(file) : resolved_place / file.filename();
  }
  for (const auto& [file, resolved] : files) {
    const LoadedPack* pack = load_once(file, resolved);
    if (std::find(packs.begin(), packs.end(), pack) == packs.end()) packs.push_back(pack);
  }
}

}  // namespace

fs::path installation_prefix() { return fs::canonical(library_folder()).parent_path(); }

void set_packaged_packs(std::vector<fs::path> folders) { packaged_packs = std::move(folders); }

void register_pack(const std::function<TenonStatus(const TenonHost*, TenonPack*)>& entry) {
  auto pack = std::make_unique<LoadedPack>();
  pack->file = "(in process)";
  const TenonStatus status = entry(&host(), pack.get());
  const auto place = [&] {
    return pack->name.empty() ? "the pack is refused" : "the pack '" + pack->name + "' is refused";
  };
  within(place, [&] { accept(*pack, status); });
  const std::lock_guard lock(registered_mutex);
  registered_packs.push_front(std::move(pack));
}

std::vector<const LoadedPack*> load_packs(const std::vector<fs::path>& first) {
  std::vector<const LoadedPack*> packs;
  for (const fs::path& place : first) {
    require(fs::exists(place), "the plugin folder '", place.string(), "' does not exist");
    add_packs_in(place, packs);
  }
  {
    const std::lock_guard lock(registered_mutex);
    for (const auto& pack : registered_packs) packs.push_back(pack.get());
  }
  for (const fs::path& place : search_path()) add_packs_in(place, packs);
  return packs;
}

}  // namespace tenon
