// Gradients that the host derives from a formula, for rules that would otherwise have to spell them out.
#pragma once

#include <functional>

#include "tenon/pack.hpp"

namespace tenon {

/// Emits nodes that compute results from operands. Any of either may be absent.
using Formula = std::function<Values(const Values& operands)>;

/// The gradients of the formula's operands, for those of its results. Operands count as independent, even if they are
/// one value. The gradient of one that is absent or no float is absent.
inline Values gradients_of(const Formula& formula, const Values& operands, Values result_gradients) {
  Values varied;
  std::vector<Type> types;
  const auto varies = [](Value x) { return x && floats.contains(x.dtype()); };
  for (const Value operand : operands) {
    if (!varies(operand)) continue;
    varied.push_back(operand);
    types.push_back(operand.type());
  }
  /// `others`, with one of `items` in the place of each operand that varies.
  const auto placed = [&](const Values& items, Values others) {
    auto next = items.begin();
    for (size_t i = 0; i < operands.size(); ++i) {
      if (varies(operands[i])) others[i] = *next++;
    }
    return others;
  };
  const Body backward = make_body(types, [&](const Values& given) {
    const Values results = formula(placed(given, operands));
    result_gradients.resize(results.size());
    return gradients(results, result_gradients, given);
  });
  return placed(inline_body(backward, varied), Values(operands.size()));
}

/// Does a gradient rule's work, given a formula that computes the node's outputs from its inputs. Unlike an expansion,
/// the formula does not take the place of the node, which keeps its kernel.
inline void differentiate_as(Gradient& g, const Formula& formula) {
  Values output_gradients;
  for (int i = 0; i < g.output_count(); ++i) output_gradients.push_back(g.output_grad(i));
  const Values found = gradients_of(formula, g.inputs(), output_gradients);
  for (int i = 0; i < g.input_count(); ++i) g.set(i, found[i]);
}

}  // namespace tenon
