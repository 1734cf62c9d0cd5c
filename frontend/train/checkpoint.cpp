#include "frontend/train/checkpoint.hpp"

#include <zlib.h>

#include "frontend/train/finite.hpp"
#include "tenon/support/files.hpp"
#include "tenon/support/text.hpp"
#include "tenon/trainer.hpp"
#include "tenon/tuning.hpp"

namespace tenon {
namespace {

const std::string version_key = "tenon_checkpoint";
const std::string version = "1";
const std::string checksum_key = "crc32";

std::string checksum(const Safetensors& content) {
  uLong crc = 0;
  const auto add = [&](std::string_view bytes) {
    if (!bytes.empty()) crc = crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
  };
  for (const auto& [key, value] : content.metadata) {
    if (key != checksum_key) add(key + value);
  }
  for (const auto& [name, tensor] : content.arrays) {
    add(text(name, tensor));
    add(bytes_of(tensor));
  }
  return to_text(crc);
}

}  // namespace

void write_checkpoint(const std::filesystem::path& file, Safetensors content) {
  content.metadata[version_key] = version;
  content.metadata[checksum_key] = checksum(content);
  write_safetensors(file, content);
}

Safetensors read_checkpoint(const std::filesystem::path& file) {
  const MappedFile mapped(file);
  const auto damaged = [&](const std::string& why) {
    return DamagedCheckpoint(text(file.string(), " is damaged, or is no checkpoint: ", why));
  };
  Safetensors content;
  try {
    content = parse_safetensors({mapped.bytes, mapped.owner});
  } catch (const Error& error) {
    throw damaged(error.what());
  }
  if (!content.metadata.contains(version_key)) throw damaged("it has no format version");
  require(content.metadata[version_key] == version, file.string(), " has the checkpoint format ",
          content.metadata[version_key], "; this version of Tenon reads format ", version);
  if (content.metadata[checksum_key] != checksum(content)) throw damaged("its checksum does not match");
  return content;
}

Setting saved(const Safetensors& checkpoint, const std::string& key) {
  require(checkpoint.metadata.contains(key), "the checkpoint lacks ", key);
  return Setting(checkpoint.metadata.at(key));
}

Setting saved_or(const Safetensors& checkpoint, const std::string& key, const std::string& otherwise) {
  return checkpoint.metadata.contains(key) ? saved(checkpoint, key) : Setting(otherwise);
}

std::optional<bool> has_checkpoint_mark(const std::filesystem::path& file) {
  const MappedFile mapped(file);
  try {
    return parse_safetensors({mapped.bytes, mapped.owner}).metadata.contains(version_key);
  } catch (const Error&) {
    return std::nullopt;
  }
}

void save_finite_model(const TrainingSession& session, const std::filesystem::path& file,
                       const SessionOptions& options) {
  finite_state(session);
  const bool as_parameters = is_safetensors(file);
  if (!as_parameters && !has_adapter(session) && session.dispensable_losses().empty()) return session.save(file);
  const Model model = shipped_model(session, options);
  if (session.replicas().leads()) as_parameters ? save_framework_weights(model, file, options) : model.save(file);
}

void save_checkpoint(const TrainingSession& session, const std::filesystem::path& file) {
  Safetensors content{finite_state(session)};
  if (session.replicas().leads()) write_checkpoint(file, std::move(content));
}

void load_checkpoint(TrainingSession& session, const std::filesystem::path& file) {
  const Tensors state = session.replicas().leads() ? read_checkpoint(file).arrays : Tensors();
  within([&] { return file.string(); }, [&] { session.set_state(state); });
}

}  // namespace tenon
