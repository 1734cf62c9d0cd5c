// A vendor's pack. It has kernels and a rewrite for ops that only have expansions, and compiles regions of Neg and Sub.
// Its results are marked, so that a test sees who made them.
#include <map>
#include <tenon/sdk/regions.hpp>

namespace {

using namespace tenon;

constexpr float mark = 7;

void fill_outputs(Call& call) {
  for (int i = 0; i < call.output_count(); ++i) {
    if (call.output(i)) std::fill_n(call.out<float>(i), call.output(i).count(), mark);
  }
}

/// A compiled region is a list of numbers: how many steps it has, the two operands of each, and then the outputs. A
/// step subtracts. Value 0 is zero, and the inputs follow it.
class Differences {
 public:
  static bool claims(const Node& node, const Options& /*options*/) {
    if (node.is("Neg")) return true;
    return node.is("Sub") && !node.input(0).constant() && !node.input(1).constant() &&
           node.input(0).dims() == node.input(1).dims();
  }

  static void compile(const Region& region) {
    require(!region.option<bool>("breaks"), "the chip is unplugged");
    std::map<TenonValue*, int64_t> numbers;
    const auto add = [&](Value value) { numbers.emplace(value.handle(), numbers.size() + 1); };
    for (const Value input : region.inputs()) add(input);
    Ints words = {static_cast<int64_t>(region.nodes().size())};
    for (const Node& node : region.nodes()) {
      words.push_back(node.is("Neg") ? 0 : numbers.at(node.input(0).handle()));
      words.push_back(numbers.at(node.input(node.input_count() - 1).handle()));
      add(node.output(0));
    }
    for (const Value output : region.outputs()) words.push_back(numbers.at(output.handle()));
    region.write(words.data(), words.size());
  }

  Differences(std::string_view bytes, void* /*stream*/) : words_(reinterpret_cast<const int64_t*>(bytes.data())) {
    require(std::getenv("VENDOR_NEEDS_NEW_BYTES") == nullptr || loads_++ > 0, "these bytes are for another driver");
  }

  Run prepare(Prepare& /*p*/) const {
    return [words = words_](Call& call) {
      for (int64_t at = 0; at < call.output(0).count(); ++at) {
        std::vector<float> values = {0};
        for (int i = 0; i < call.input_count(); ++i) values.push_back(call.in<float>(i)[at]);
        for (int64_t i = 0; i < words[0]; ++i) values.push_back(values[words[1 + 2 * i]] - values[words[2 + 2 * i]]);
        for (int i = 0; i < call.output_count(); ++i) call.out<float>(i)[at] = values[words[1 + 2 * words[0] + i]];
      }
    };
  }

 private:
  static inline int loads_ = 0;
  const int64_t* words_;
};

Values fuse_mish_and_selu(Rule& r) {
  const Node mish = r.input(0).producer("Mish");
  return mish ? Values(emit("Sign", {mish.input(0)})) : Values();
}

}  // namespace

TENON_OPS(pack) {
  for (const char* op : {"Conv", "ConvTranspose", "Gemm", "BatchNormalization", "MaxPool", "AveragePool",
                         "LayerNormalization", "InstanceNormalization", "CenterCropPad", "DepthToSpace"}) {
    pack.extend("", op, onnx_opset).kernel<float>(fill_outputs);
  }
  pack.rewrite("mish_selu", "Selu", Stage::fuse, fuse_mish_and_selu);
  pack.rewrite("misspelt", "Celu2", Stage::fuse, fuse_mish_and_selu);
  pack.option({"breaks", 0});
  compile_regions<Differences>(pack);
}
