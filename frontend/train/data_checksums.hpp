// Tells a run that resumes whether its data is still that of the checkpoint.
#pragma once

#include <map>
#include <string>

#include "frontend/data/formats.hpp"
#include "frontend/train/feed.hpp"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"

namespace tenon {

class DataChecksums {
 public:
  void add(const char* key, const Feed& feed) {
    if (feed.batches() == nullptr) return;
    for (const auto& [name, sum] : feed.batches()->source().checksums()) sums_[text("'", name, "' in ", key)] = sum;
  }

  void save(Safetensors& checkpoint) const {
    for (const auto& [array, sum] : sums_) checkpoint.metadata[prefix + array] = sum;
  }

  /// Going on with corrected or new data is often meant, so it is allowed.
  void warn_of_changes(const Safetensors& checkpoint) const {
    std::vector<std::string> changed;
    for (const auto& [array, sum] : sums_) {
      const auto saved = checkpoint.metadata.find(prefix + array);
      if (saved != checkpoint.metadata.end() && saved->second != sum) changed.push_back(array);
    }
    if (!changed.empty()) log::warning("the data differs from that of the checkpoint: " + join(changed));
  }

 private:
  static constexpr const char* prefix = "checksum of ";

  std::map<std::string, std::string> sums_;
};

}  // namespace tenon
