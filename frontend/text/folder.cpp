#include "frontend/text/folder.hpp"

#include <algorithm>

#include "frontend/data/json.hpp"
#include "tenon/support/files.hpp"
#include "tenon/support/text.hpp"

namespace tenon::language {
namespace {

namespace fs = std::filesystem;

bool is_file(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_regular_file(path, unreadable);
}

/// Absent if there is no such file.
Setting read_configuration(const fs::path& file) {
  if (!is_file(file)) return {};
  const MappedFile json(file);
  return within([&] { return file.string(); }, [&] { return parse_json(json.bytes); });
}

/// Relative to the folder. A hub's repository keeps them in onnx/.
std::vector<std::string> models_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::path place : {"", "onnx"}) {
    std::error_code missing;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder / place, missing)) {
      if (entry.path().extension() == ".onnx") names.push_back(place / entry.path().filename());
    }
  }
  std::ranges::sort(names);
  return names;
}

fs::path find_decoder(const fs::path& folder, const fs::path& chosen) {
  const std::vector<std::string> models = models_in(folder);
  if (!chosen.empty()) {
    for (const fs::path& file : {folder / chosen, folder / "onnx" / chosen, chosen}) {
      if (is_file(file)) return file;
    }
    fail(folder.string(), " has no decoder '", chosen.string(), "'", suggest(chosen.string(), models));
  }
  require(!models.empty(), folder.string(), " has no decoder: there is no .onnx file in it, or in its onnx/");
  require(models.size() == 1, folder.string(),
          " has several models; pick the decoder with --model, or model= in Python: ", join(models));
  return folder / models[0];
}

const Setting& first_given(std::initializer_list<const Setting*> candidates) {
  const auto* const given = std::ranges::find_if(candidates, [](const Setting* one) { return bool(*one); });
  return **std::min(given, candidates.end() - 1);
}

Tokens token_list(const Setting& one_or_more) {
  Tokens ids;
  for (const Setting& id : one_or_more.as_list()) ids.push_back(id.as_integer());
  return ids;
}

}  // namespace

Folder::Folder(const fs::path& folder, const fs::path& chosen) : tokenizer(folder / "tokenizer.json") {
  std::error_code unreadable;
  require(fs::is_directory(folder, unreadable), folder.string(), " is not a folder");
  const Setting config = read_configuration(folder / "config.json");
  const Setting generation = read_configuration(folder / "generation_config.json");
  const Setting genai = read_configuration(folder / "genai_config.json")["model"];

  const Setting& listed = genai["decoder"]["filename"];
  decoder = find_decoder(folder, chosen.empty() && listed ? fs::path(listed.as_string()) : chosen);
  require(is_file(tokenizer), folder.string(), " has no tokenizer.json");

  const Setting& length = first_given(
      {&genai["context_length"], &config["max_position_embeddings"], &config["n_positions"], &config["max_seq_len"]});
  if (length) context_length = length.as_integer();
  const auto tokens = [&](const char* key) {
    return token_list(first_given({&generation[key], &genai[key], &config[key]}));
  };
  start_tokens = tokens("bos_token_id");
  stop_tokens = tokens("eos_token_id");
}

}  // namespace tenon::language
