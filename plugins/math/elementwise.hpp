// Defining elementwise ops. Each gives a formula for one element, from which come its loops; program.hpp runs them.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "plugins/math/autovectorize.hpp"
#include "plugins/math/loop.hpp"
#include "tenon/pack.hpp"

namespace tenon {

/// Rough times per element, which decide how many elements are worth a thread.
namespace cost {
inline constexpr int arithmetic = 1;
inline constexpr int polynomial = 4;
inline constexpr int library_call = 32;
}  // namespace cost

struct TypedLoop {
  TypeSet types;  // of the op's last input
  Loop run = nullptr;
  int arity = 1;
  bool gives_bool = false;
  int cost = cost::arithmetic;
};

struct Loops {
  std::vector<TypedLoop> by_type;
  Parameters (*parameters)(const AttributeReader&) = nullptr;

  const TypedLoop& find(DType dtype) const;
  Parameters read_parameters(const AttributeReader& node) const {
    return parameters != nullptr ? parameters(node) : Parameters{};
  }
};

Loops operator+(Loops some, const Loops& more);
/// Gives the loops a way to read the op's attributes.
Loops with_parameters(Parameters (*parameters)(const AttributeReader&), Loops loops);

/// The compiler vectorizes loops over bytes, but not over bools.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

/// F{}(x...), with the Parameters as a last argument if F takes them.
template <class F, class... Inputs>
auto evaluate(Parameters parameters, Inputs... x) {
  if constexpr (std::is_invocable_v<F, Inputs...>) {
    return F{}(x...);
  } else {
    return F{}(x..., parameters);
  }
}

template <class F, class... Inputs>
using Result = decltype(evaluate<F>({}, Stored<Inputs>{}...));

template <class F, class... Inputs>
void map_elements(const void* const* inputs, void* output, int64_t count, Parameters parameters) {
  auto* y = static_cast<Stored<Result<F, Inputs...>>*>(output);
  [=]<size_t... K>(std::index_sequence<K...>) {
    const void* const x[] = {inputs[K]...};
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (int64_t i = 0; i < count; ++i) y[i] = evaluate<F>(parameters, static_cast<const Stored<Inputs>*>(x[K])[i]...);
  }
  (std::index_sequence_for<Inputs...>());
}

/// The loop of a formula whose first operands are Inputs and whose others are T. It serves `types`.
template <int Arity, class T, class... Inputs, class F>
TypedLoop loop_of(F formula, TypeSet types, int cost = cost::arithmetic) {
  if constexpr (sizeof...(Inputs) < Arity) {
    return loop_of<Arity, T, Inputs..., T>(formula, types, cost);
  } else {
    return {types, vectorized<T, map_elements<F, Inputs...>>(), Arity, std::is_same_v<Result<F, Inputs...>, bool>,
            cost};
  }
}

/// The loops of a formula with Arity operands, all of one of Ts.
template <int Arity, class... Ts, class F>
Loops loops(F formula, int cost = cost::arithmetic) {
  return {{loop_of<Arity, Ts>(formula, dtype_of<Ts>, cost)...}};
}

/// F on operands that are converted to Wide, with the result cut to their own type.
template <class Wide, class F>
struct Widened {
  template <class T, class... Others>
  T operator()(T x, Others... others) const {
    return static_cast<T>(F{}(static_cast<Wide>(x), static_cast<Wide>(others)...));
  }
};

/// For a formula in which signed and unsigned integers have the same bits, and wrap around.
template <int Arity, class F>
Loops wrapping_loops(F formula) {
  return {{loop_of<Arity, uint64_t>(formula, DType::int64 | DType::uint64),
           loop_of<Arity, uint32_t>(formula, DType::int32 | DType::uint32),
           loop_of<Arity, uint16_t>(Widened<uint32_t, F>{}, DType::int16 | DType::uint16),
           loop_of<Arity, uint8_t>(Widened<uint32_t, F>{}, DType::int8 | DType::uint8)}};
}

/// For a formula that depends on the order of integers, or on their signs.
template <int Arity, class F>
Loops integer_loops(F formula) {
  return loops<Arity, int64_t, uint64_t, int32_t, uint32_t, int16_t, uint16_t, int8_t, uint8_t>(formula);
}

inline Loops float32_loop(Loop run) { return {{{.types = DType::float32, .run = run, .cost = cost::polynomial}}}; }

/// A vector loop for float32, and a plain formula for float64.
template <class F>
Loops transcendental(Loop vector_loop, F formula) {
  return float32_loop(vector_loop) + loops<1, double>(formula, cost::library_call);
}

/// Starts the newest schema of an op, with its shape rule and kernel. `name` may have a domain, as for emit().
Op elementwise(const Pack& pack, const char* name, int since, const Loops& loops);

/// The loops of an op that elementwise() defined, or null.
const Loops* find_elementwise(const std::string& name);

/// ONNX's names for the operands of a unary op.
struct UnaryNames {
  const char* input;
  const char* output;
};
inline constexpr UnaryNames x_to_y{"X", "Y"};
inline constexpr UnaryNames input_to_output{"input", "output"};

Op unary_signature(const Op& op, UnaryNames names, TypeSet types);
Op unary(const Pack& pack, const char* name, int since, UnaryNames names, TypeSet types, const Loops& loops);

struct BinarySignature {
  TypeSet types;
  bool compares = false;  // the result is bool
  uint32_t flags = 0;     // of both inputs
};

/// C = f(A, B). An op whose `since` is 7 also gets its older schema, with the attributes `broadcast` and `axis`.
Op binary(const Pack& pack, const char* name, int since, const char* doc, BinarySignature signature,
          const Loops& loops);

/// Completes the schema that a binary op had before opset 7.
void legacy_broadcast(const Op& op);

/// The gradient rule of a unary op, from dx = rule(dy, x, y).
std::function<void(Gradient&)> derivative(Value (*rule)(Value dy, Value x, Value y));

}  // namespace tenon
