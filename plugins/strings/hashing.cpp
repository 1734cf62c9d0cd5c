// MurmurHash3, by which scikit-learn's FeatureHasher gives each feature its column.
#include <bit>
#include <cstring>

#include "tenon/pack.hpp"

namespace tenon {
namespace {

/// Appleby's hash, in its form of 32 bits.
uint32_t murmur_hash(std::string_view bytes, uint32_t seed) {
  uint32_t hash = seed;
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint32_t)) {
    uint32_t word = 0;
    const size_t length = std::min(sizeof word, bytes.size() - at);
    std::memcpy(&word, &bytes[at], length);
    hash ^= std::rotl(word * 0xCC9E2D51, 15) * 0x1B873593;
    if (length == sizeof word) hash = std::rotl(hash, 13) * 5 + 0xE6546B64;
  }
  hash ^= static_cast<uint32_t>(bytes.size());
  hash = (hash ^ hash >> 16) * 0x85EBCA6B;
  hash = (hash ^ hash >> 13) * 0xC2B2AE35;
  return hash ^ hash >> 16;
}

void infer_hashes(Infer& c) {
  c.set_dtype(0, c.attribute<bool>("positive") ? DType::uint32 : DType::int32);
  like_input(c);
}

void run_hashes(Call& call) {
  const TensorView x = call.input(0);
  const auto seed = static_cast<uint32_t>(call.attribute<int64_t>("seed"));
  const int64_t size = size_of(x.dtype());
  for (int64_t i = 0; i < x.count(); ++i) {
    const std::string_view own_bytes(x.raw<const char>() + i * size, size);
    call.output(0).raw<uint32_t>()[i] = murmur_hash(x.dtype() == DType::string ? x.string(i) : own_bytes, seed);
  }
}

}  // namespace

TENON_OPS(pack) {
  const TypeSet keys =
      DType::string | DType::int32 | DType::uint32 | DType::int64 | DType::uint64 | DType::float32 | DType::float64;
  pack.op("com.microsoft", "MurmurHash3", 1)
      .doc("A hash of 32 bits of each string, or of each number's bytes.")
      .input("X", keys)
      .output("Y", DType::uint32 | DType::int32)
      .attribute("positive", 1)
      .attribute("seed", 0)
      .shape(infer_hashes)
      .kernel(keys, run_hashes);
}

}  // namespace tenon
