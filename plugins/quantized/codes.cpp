// Pack and Unpack: small codes as a stream of bits along an axis, from each word's low bit up.
#include <bit>

#include "tenon/pack.hpp"

namespace tenon {
namespace {

constexpr TypeSet word_types = DType::uint8 | DType::uint32;

/// `group` codes are the digits of a number in base `radix`, the least first, and that number takes `width` bits.
struct Coding {
  explicit Coding(const AttributeReader& node) {
    const bool has_bits = node.has_attribute("bits");
    require(has_bits != node.has_attribute("radix") && has_bits != node.has_attribute("group_size"),
            "either bits, or both radix and group_size must be given");
    const auto bits = node.attribute_or<int64_t>("bits", 1);
    require(bits >= 1 && bits <= 8, "bits is ", bits, ", but must be from 1 to 8");
    radix = node.attribute_or<int64_t>("radix", int64_t{1} << bits);
    group = node.attribute_or<int64_t>("group_size", 1);
    require(radix >= 2 && radix <= 256 && group >= 1, "radix is ", radix, " and group_size ", group,
            ", but they must be from 2 to 256, and positive");
    int64_t numbers = 1;
    for (int64_t i = 0; i < group; ++i) {
      require(!__builtin_mul_overflow(numbers, radix, &numbers), "groups of ", group, " codes with the radix ", radix,
              " do not fit in 63 bits");
    }
    width = static_cast<int>(std::bit_width(static_cast<uint64_t>(numbers - 1)));
  }

  Dim words(Dim codes, DType word) const {
    const Dim bits = (codes + (group - 1)) / group * width;
    return (bits + (bits_of(word) - 1)) / bits_of(word);
  }

  int64_t radix;
  int64_t group;
  int width;
};

/// One line of words along the axis, as bytes.
struct WordLine {
  uint8_t& byte(int64_t i) const { return first[(i >> word_shift) * stride + (i & ((1 << word_shift) - 1))]; }

  uint64_t read(int64_t bit, int count) const {
    uint64_t number = byte(bit / 8) >> (bit % 8);
    for (int64_t done = 8 - bit % 8; done < count; done += 8) number |= uint64_t{byte((bit + done) / 8)} << done;
    return number & ((uint64_t{1} << count) - 1);
  }

  /// Those bits must be 0.
  void write(int64_t bit, int count, uint64_t number) const {
    byte(bit / 8) |= static_cast<uint8_t>(number << (bit % 8));
    for (int64_t done = 8 - bit % 8; done < count; done += 8) byte((bit + done) / 8) = number >> done;
  }

  uint8_t* first;
  int64_t stride;
  int word_shift;  // a word has 2 to this many bytes
};

/// Calls f(codes, their stride, their count, words) for each line along the node's axis.
template <class F>
void for_coded_lines(const Call& call, TensorView codes, TensorView words, const F& f) {
  constexpr int64_t thread_codes = 4096;  // fewer are done faster than another thread starts
  const int axis = normalize_axis(call.attribute<int64_t>("axis"), codes.rank());
  const int64_t inner = codes.shape().product(axis + 1);
  const int64_t length = codes.size(axis);
  const int64_t word_size = size_of(words.dtype());
  parallel_for(codes.shape().product(0, axis) * inner, ceil_div(thread_codes, length), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const auto start = [&](int64_t size) { return line / inner * size * inner + line % inner; };
      const WordLine packed{words.raw<uint8_t>() + start(words.size(axis)) * word_size, inner * word_size,
                            word_size == 1 ? 0 : 2};
      f(codes.raw<uint8_t>() + start(length), inner, length, packed);
    }
  });
}

void infer_pack(Infer& c) {
  const auto word = c.attribute<DType>("output_type");
  require(word_types.contains(word), "output_type is ", word, ", but one of ", word_types, " is expected");
  c.set_dtype(0, word);
  const Coding coding(c);
  Dims dims = c.input(0).dims();
  Dim& length = dims[c.attribute<int64_t>("axis")];
  length = coding.words(length, word);
  c.set(0, dims);
}

void run_pack(Call& call) {
  const Coding coding(call);
  std::fill_n(call.output(0).raw<uint8_t>(), call.output(0).bytes(), 0);
  const auto pack_line = [&](const uint8_t* codes, int64_t stride, int64_t length, const WordLine& words) {
    for (int64_t first = 0, bit = 0; first < length; first += coding.group, bit += coding.width) {
      uint64_t number = 0;
      for (int64_t i = std::min(first + coding.group, length) - 1; i >= first; --i) {
        const int code = codes[i * stride];
        require(code < coding.radix, "the code ", code, " is out of range for the radix ", coding.radix);
        number = number * coding.radix + code;
      }
      words.write(bit, coding.width, number);
    }
  };
  for_coded_lines(call, call.input(0), call.output(0), pack_line);
}

void infer_unpack(Infer& c) {
  const Coding coding(c);
  Dims dims = c.input(0).dims();
  Dim& length = dims[c.attribute<int64_t>("axis")];
  const Dim words = std::exchange(length, Dim());
  c.set(0, dims);
  length = c.value(1).scalar<int64_t>();
  require(length.known() && length.raw() >= 0, "count is negative");
  const Dim needed = coding.words(length, c.input(0).dtype());
  require(!differs(words, needed), "X has ", words, " words along the axis, but ", length, " codes take ", needed);
  c.set(0, dims);
}

void run_unpack(Call& call) {
  const Coding coding(call);
  const auto unpack_line = [&](uint8_t* codes, int64_t stride, int64_t length, const WordLine& words) {
    for (int64_t first = 0, bit = 0; first < length; first += coding.group, bit += coding.width) {
      uint64_t number = words.read(bit, coding.width);
      for (int64_t i = first; i < std::min(first + coding.group, length); ++i, number /= coding.radix)
        codes[i * stride] = number % coding.radix;
    }
  };
  for_coded_lines(call, call.output(0), call.input(0), unpack_line);
}

Op with_coding(const Op& op) {
  return op.attribute("axis", -1).optional<int64_t>("bits").optional<int64_t>("radix").optional<int64_t>("group_size");
}

}  // namespace

TENON_OPS(pack) {
  with_coding(pack.op("Pack", 29))
      .doc("Packs codes of a few bits, or groups of codes in some radix, into words along an axis.")
      .input("X", DType::uint8)
      .output("Y", word_types)
      .attribute("output_type", DType::uint8)
      .shape(infer_pack)
      .kernel(DType::uint8, run_pack)
      .example("[2, 19] in 0..7 <bits = 3>");

  with_coding(pack.op("Unpack", 29))
      .doc("The inverse of Pack.")
      .type("TStorage", word_types)
      .input("X", "TStorage")
      .input("count", DType::int64)
      .output("Y", DType::uint8)
      .shape(infer_unpack)
      .kernel(word_types, run_unpack)
      .example("uint8[2, 8] in 0..255, []{19} <bits = 3>");
}

}  // namespace tenon
