// Compiles chains of Neg and LeakyRelu, with the one mistake that the environment's TENON_TEST_FAULT names, or with
// none.
#include <cstdlib>
#include <tenon/sdk/regions.hpp>

namespace {

using namespace tenon;

bool is(std::string_view fault) {
  const char* chosen = std::getenv("TENON_TEST_FAULT");
  return chosen != nullptr && fault == chosen;
}

/// The slopes for positive and for negative x.
struct Slopes {
  float up;
  float down;
};

/// A compiled region is the slopes of each output over its one input.
class Chain {
 public:
  static bool claims(const Node& node, const Options& /*options*/) {
    return !is("claims_nothing") && (node.is("Neg") || node.is("LeakyRelu")) && node.input(0).dtype() == DType::float32;
  }

  static void compile(const Region& region) {
    for (const Value output : region.outputs()) {
      const Slopes slopes = slopes_of(is("inner_output") ? region.nodes().back().output(0) : output);
      region.write(&slopes, 1);
    }
  }

  Chain(std::string_view bytes, void* /*stream*/) : slopes_(reinterpret_cast<const Slopes*>(bytes.data())) {}

  Run prepare(Prepare& /*p*/) const {
    return [slopes = slopes_](Call& call) {
      const float* x = call.in<float>(0);
      const int64_t count = std::min<int64_t>(call.input(0).count(), is("long") ? 1024 : INT64_MAX);
      for (int k = 0; k < call.output_count(); ++k) {
        for (int64_t i = 0; i < count; ++i) call.out<float>(k)[i] = x[i] * (x[i] > 0 ? slopes[k].up : slopes[k].down);
      }
    };
  }

 private:
  static Slopes slopes_of(Value value) {
    const Node node = value.producer();
    if (!node) return {1, 1};
    const auto [up, down] = slopes_of(node.input(0));
    if (node.is("Neg")) return {-up, -down};
    const float alpha = is("attribute") ? 0.01F : node.attribute<float>("alpha");
    if (is("fusion")) return {up, alpha * down};
    return {up < 0 ? alpha * up : up, down > 0 ? alpha * down : down};
  }

  const Slopes* slopes_;
};

}  // namespace

TENON_OPS(pack) {
  compile_regions<Chain>(pack);
  if (is("relies_on")) pack.relies_on("absent");
  if (is("rewrites_nothing")) pack.rewrite("idle", "Relu7", Stage::fuse, [](Rule&) { return Values(); });
}
