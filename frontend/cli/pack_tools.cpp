// tenon pack new and pack check
#include <algorithm>

#include "frontend/check/pack_check.hpp"
#include "frontend/cli/commands.hpp"
#include "tenon/packs.hpp"
#include "tenon/support/files.hpp"

namespace tenon::cli {
namespace {

struct TemplateFile {
  std::string_view folder;  ///< a language, or "common"
  std::string_view name;
  std::string_view content;
};

constexpr TemplateFile template_files[] = {
#include "template_files.inc"
};

/// Puts each value in the place of its @key@.
std::string filled(std::string_view form, const std::map<std::string, std::string, std::less<>>& values) {
  std::string made;
  for (size_t open = form.find('@'); open != std::string_view::npos; open = form.find('@')) {
    const size_t close = form.find('@', open + 1);
    const std::string key(form.substr(open + 1, close - open - 1));
    made.append(form.substr(0, open)).append(values.at(key));
    form.remove_prefix(close + 1);
  }
  return made.append(form);
}

std::string cmake_escaped(std::string_view chars) {
  std::string escaped;
  for (const char c : chars) escaped.append(c == '\\' || c == '"' || c == '$' ? "\\" : "").push_back(c);
  return escaped;
}

}  // namespace

int pack_new_command(const Arguments& arguments) {
  const std::filesystem::path folder = (std::filesystem::path(arguments.pack) / "").parent_path();
  const std::string name = folder.filename().string();
  const auto is_allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; };
  require(std::isalpha(static_cast<unsigned char>(name.c_str()[0])) != 0 && std::ranges::all_of(name, is_allowed), "'",
          name, "' cannot name a pack; expected a letter, and then letters, digits, '_' or '-'");
  require(
      !std::filesystem::exists(folder) || (std::filesystem::is_directory(folder) && std::filesystem::is_empty(folder)),
      "'", folder.string(), "' already exists");
  for (const PackInfo& pack : list_packs().packs) {
    require(pack.name != name, "a pack named '", name, "' would hide '", pack.file.string(), "'; choose another name");
  }

  std::string identifier = name;
  std::ranges::replace(identifier, '-', '_');
  const std::string domain = "com.example." + identifier;
  const std::map<std::string, std::string, std::less<>> values = {
      {"name", name},
      {"domain", domain},
      {"package", identifier + "_pack"},
      {"language", arguments.language == "c" ? "C" : "CXX"},
      {"source", "square." + arguments.language},
      {"prefix", cmake_escaped(installation_prefix().string())}};
  std::filesystem::create_directories(folder);
  for (const TemplateFile& file : template_files) {
    if (file.folder == "common" || file.folder == arguments.language)
      write_atomically(folder / file.name, filled(file.content, values));
  }
  print(text("Made '", folder.string(), "', with the op ", domain, ".Square. In that folder:\n",
             "  cmake -B build && cmake --build build && ctest --test-dir build"));
  return 0;
}

int pack_check_command(const Arguments& arguments) {
  const checking::Request request = {arguments.pack, arguments.timeout, arguments.quick, arguments.op};
  const checking::Report report = checking::check_pack(request, load_settings(arguments).options);
  if (arguments.json) {
    Strings unchecked;
    for (const auto& [part, reason] : report.unchecked) unchecked.push_back(text(part, " (", reason, ")"));
    print_json(Json::object({{"pack", report.pack},
                             {"checked", Json::array(report.checked)},
                             {"not_checked", Json::array(unchecked)},
                             {"notes", Json::array(report.notes)},
                             {"faults", Json::array(report.faults)}}));
  } else {
    if (!report.pack.empty()) print(report.pack);
    std::map<std::string, Strings> by_reason;
    for (const auto& [part, reason] : report.unchecked) by_reason[reason].push_back(part);
    for (const auto& [reason, parts] : by_reason) print(text("not checked, as ", reason, ":\n  ", join(parts, "\n  ")));
    for (const std::string& note : report.notes) print("note: " + note);
    for (const std::string& fault : report.faults) print("fault: " + fault);
    print(text("parts checked: ", report.checked.size(), " of ", report.checked.size() + report.unchecked.size(),
               "; faults: ", report.faults.size()));
  }
  return report.faults.empty() ? 0 : 1;
}

}  // namespace tenon::cli
