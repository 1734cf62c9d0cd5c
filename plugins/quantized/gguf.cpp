// DequantizePacked: the block formats of GGUF files. Each function below gives element i of one block.
#include <cmath>
#include <cstring>

#include "tenon/pack.hpp"

namespace tenon {
namespace {

/// The bytes of a block, whose fields are little-endian.
struct GgufBlock {
  template <class T>
  T read(int at) const {
    T value;
    std::memcpy(&value, bytes + at, sizeof value);
    return value;
  }
  float half(int at) const { return read<Float16>(at); }
  int signed_byte(int at) const { return read<int8_t>(at); }

  /// Code i of the field at `at`. Each run of `run` bytes holds `run` codes in its low bits, then as many in the next.
  int code(int at, int bits, int run, int i) const {
    const int planes = 8 / bits;
    const int byte = bytes[at + i / (run * planes) * run + i % run];
    return (byte >> (i / run % planes * bits)) & ((1 << bits) - 1);
  }

  const uint8_t* bytes;
};

float times(float scale, int code) { return scale * static_cast<float>(code); }

float nonlinear_level(int code) {
  constexpr float levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  return levels[code];
}

/// Twice a float4e2m1.
float doubled_fp4(int code) {
  constexpr int sizes[] = {0, 1, 2, 3, 4, 6, 8, 12};
  return static_cast<float>(code < 8 ? sizes[code] : -sizes[code - 8]);
}

/// Bit 4 of each of the 32 codes comes first, and then their low halves.
int five_bit_code(GgufBlock b, int at, int i) { return b.code(at, 1, 1, i) << 4 | b.code(at + 4, 4, 16, i); }

float q4_0(GgufBlock b, int i) { return times(b.half(0), b.code(2, 4, 16, i) - 8); }
float q4_1(GgufBlock b, int i) { return times(b.half(0), b.code(4, 4, 16, i)) + b.half(2); }
float q5_0(GgufBlock b, int i) { return times(b.half(0), five_bit_code(b, 2, i) - 16); }
float q5_1(GgufBlock b, int i) { return times(b.half(0), five_bit_code(b, 4, i)) + b.half(2); }
float q8_0(GgufBlock b, int i) { return times(b.half(0), b.signed_byte(2 + i)); }
float q8_1(GgufBlock b, int i) { return times(b.half(0), b.signed_byte(4 + i)); }
float q1_0(GgufBlock b, int i) { return b.code(2, 1, 1, i) != 0 ? b.half(0) : -b.half(0); }
float q2_0(GgufBlock b, int i) { return times(b.half(0), b.code(2, 2, 1, i) - 1); }

float q2_k(GgufBlock b, int i) {
  const int factors = b.bytes[i / 16];
  return times(times(b.half(80), factors & 15), b.code(16, 2, 32, i)) - times(b.half(82), factors >> 4);
}

float q3_k(GgufBlock b, int i) {
  const int factor = (b.code(104, 2, 4, i / 16) << 4 | b.code(96, 4, 8, i / 16)) - 32;
  return times(times(b.half(108), factor), (b.code(0, 1, 32, i) << 2 | b.code(32, 2, 32, i)) - 4);
}

/// Eight scales and eight minima of 6 bits share 12 bytes. The later four of each take the top bits of the first four.
float with_scale_and_minimum(GgufBlock b, int i, int code) {
  const int part = i / 32;
  const auto factor = [&](int which) {
    const int early = b.bytes[4 + 4 * which + part % 4];
    return part < 4 ? early & 63 : (early >> 6) << 4 | b.code(12, 4, 4, 4 * which + part % 4);
  };
  return times(times(b.half(0), factor(0)), code) - times(b.half(2), factor(1));
}

float q4_k(GgufBlock b, int i) { return with_scale_and_minimum(b, i, b.code(16, 4, 32, i)); }
float q5_k(GgufBlock b, int i) {
  return with_scale_and_minimum(b, i, b.code(16, 1, 32, i) << 4 | b.code(48, 4, 32, i));
}

float q6_k(GgufBlock b, int i) {
  const int code = (b.code(128, 2, 32, i) << 4 | b.code(0, 4, 64, i)) - 32;
  return times(times(b.half(208), b.signed_byte(192 + i / 16)), code);
}

float q8_k(GgufBlock b, int i) { return times(b.read<float>(0), b.signed_byte(4 + i)); }

float iq4_nl(GgufBlock b, int i) { return b.half(0) * nonlinear_level(b.code(2, 4, 16, i)); }

float iq4_xs(GgufBlock b, int i) {
  const int factor = (b.code(2, 2, 1, i / 32) << 4 | b.code(4, 4, 1, i / 32)) - 32;
  return times(b.half(0), factor) * nonlinear_level(b.code(8, 4, 16, i));
}

/// A byte is a fraction of 256, whose digits in base 3 are the codes. They lie in runs of 32, 16 and 4 bytes.
float tq1_0(GgufBlock b, int i) {
  constexpr int powers[] = {1, 3, 9, 27, 81};
  const int at = i < 160 ? 0 : i < 240 ? 32 : 48;
  const int run = i < 160 ? 32 : i < 240 ? 16 : 4;
  const int position = i - 5 * at;
  const int fraction = b.bytes[at + position % run] * powers[position / run] % 256;
  return times(b.half(52), fraction * 3 / 256 - 1);
}

float tq2_0(GgufBlock b, int i) { return times(b.half(64), b.code(0, 2, 32, i) - 1); }

float mxfp4(GgufBlock b, int i) {
  return static_cast<float>(std::ldexp(doubled_fp4(b.code(1, 4, 16, i)), b.bytes[0] - 128));
}

/// Each 16 elements have a float8e4m3fn without its sign, in which NaN counts as 0.
float nvfp4(GgufBlock b, int i) {
  const int scale = b.bytes[i / 16] == 127 ? 0 : b.bytes[i / 16];
  const int exponent = scale >> 3 & 15;
  const int mantissa = (scale & 7) + (exponent > 0 ? 8 : 0);
  return std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - 11) * doubled_fp4(b.code(4, 4, 8, i));
}

struct GgufFormat {
  const char* name;
  int elements;
  int bytes;
  float (*element)(GgufBlock, int);
};

constexpr GgufFormat gguf_formats[] = {
    {"gguf:q4_0", 32, 18, q4_0},       {"gguf:q4_1", 32, 20, q4_1},    {"gguf:q5_0", 32, 22, q5_0},
    {"gguf:q5_1", 32, 24, q5_1},       {"gguf:q8_0", 32, 34, q8_0},    {"gguf:q8_1", 32, 36, q8_1},
    {"gguf:q1_0", 128, 18, q1_0},      {"gguf:q2_0", 64, 18, q2_0},    {"gguf:q2_k", 256, 84, q2_k},
    {"gguf:q3_k", 256, 110, q3_k},     {"gguf:q4_k", 256, 144, q4_k},  {"gguf:q5_k", 256, 176, q5_k},
    {"gguf:q6_k", 256, 210, q6_k},     {"gguf:q8_k", 256, 292, q8_k},  {"gguf:iq4_nl", 32, 18, iq4_nl},
    {"gguf:iq4_xs", 256, 136, iq4_xs}, {"gguf:tq1_0", 256, 54, tq1_0}, {"gguf:tq2_0", 256, 66, tq2_0},
    {"gguf:mxfp4", 32, 17, mxfp4},     {"gguf:nvfp4", 64, 36, nvfp4}};

const GgufFormat& gguf_format(const AttributeReader& node) {
  const auto name = node.attribute<std::string_view>("format");
  Strings known;
  for (const GgufFormat& format : gguf_formats) {
    if (name == format.name) return format;
    known.emplace_back(format.name);
  }
  fail("the format '", name, "' is not supported; these are: ", join(known));
}

/// The kernel gives float32.
Values cast_decoded(Rule& r) {
  const auto dtype = r.attribute<DType>("output_dtype");
  require(floats.contains(dtype), "output_dtype is ", dtype, ", but one of ", floats, " is expected");
  if (dtype == DType::float32) return {};
  return cast(emit("DequantizePacked", r.inputs(), r.attributes({"output_dtype"})), dtype);
}

void infer_dequantize_packed(Infer& c) {
  const GgufFormat& format = gguf_format(c);
  const auto shape = c.attribute<Ints>("shape");
  require(!shape.empty() && *std::ranges::min_element(shape) >= 0 && shape.back() % format.elements == 0, "shape is ",
          shape, ", but must have no negative size, and end in a multiple of ", format.elements);
  c.expect(0, "x", {Dims(shape).product() / format.elements * format.bytes});
  c.set_dtype(0, DType::float32);
  c.set(0, shape);
}

void run_dequantize_packed(Call& call) {
  constexpr int64_t thread_elements = 4096;  // fewer are done faster than another thread starts
  const GgufFormat& format = gguf_format(call);
  parallel_for(call.input(0).count() / format.bytes, thread_elements / format.elements,
               [&](int64_t begin, int64_t end) {
                 for (int64_t block = begin; block < end; ++block) {
                   const GgufBlock from{call.in<uint8_t>(0) + block * format.bytes};
                   float* to = call.out<float>(0) + block * format.elements;
                   for (int i = 0; i < format.elements; ++i) to[i] = format.element(from, i);
                 }
               });
}

}  // namespace

TENON_OPS(pack) {
  pack.op("DequantizePacked", 29)
      .doc("Decodes the bytes of a tensor in one of GGUF's block formats, but for the iq1, iq2 and iq3 ones.")
      .input("x", DType::uint8)
      .output("y", floats)
      .required<std::string>("format")
      .required<Ints>("shape")
      .attribute("output_dtype", DType::float32)
      .simplify(cast_decoded)
      .shape(infer_dequantize_packed)
      .kernel(DType::uint8, run_dequantize_packed)
      .example(R"([36] in 0..63 <format = "gguf:q4_0", shape = [2, 32]>)");
}

}  // namespace tenon
