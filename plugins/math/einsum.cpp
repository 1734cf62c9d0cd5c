// Einsum, written as transposes, sums and matrix products. Each axis has a label: a letter, or for the axes of an
// ellipsis a character that counts them from the last.
#include <algorithm>
#include <cctype>
#include <string>

#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

struct Term {
  Value value;
  std::string labels;
};

bool has(const std::string& labels, char label) { return labels.find(label) != std::string::npos; }

/// The labels that are in `others`, or with `wanted` false those that are not.
std::string filter(std::string labels, const std::string& others, bool wanted) {
  std::erase_if(labels, [&](char label) { return has(others, label) != wanted; });
  return labels;
}

Ints positions(const std::string& wanted, const std::string& labels) {
  Ints found;
  for (const char label : wanted) found.push_back(static_cast<int64_t>(labels.find(label)));
  return found;
}

int count_letters(const std::string& written) {
  return static_cast<int>(
      std::count_if(written.begin(), written.end(), [](unsigned char c) { return std::isalpha(c); }));
}

/// The labels of one written term, whose ellipsis stands for `hidden` axes.
std::string parse_labels(std::string written, int hidden) {
  const size_t dots = written.find("...");
  const size_t others = dots == std::string::npos ? 0 : 3;
  require(count_letters(written) + others == written.size(), "the equation's term '", written,
          "' must have only letters and at most one ellipsis");
  std::string spelt_out;
  for (int axis = hidden; axis > 0; --axis) spelt_out.push_back(static_cast<char>(axis));
  return dots == std::string::npos ? written : written.replace(dots, 3, spelt_out);
}

/// Sizes [first, first + count) of x.
Value sizes(Value x, size_t first, size_t count) {
  return shape_of(x, static_cast<int64_t>(first), static_cast<int64_t>(first + count));
}

Value arrange(const Term& term, const std::string& order) {
  return order == term.labels ? term.value : transpose(term.value, positions(order, term.labels));
}

/// Keeps the diagonal wherever a label repeats.
void take_diagonals(Term& term) {
  for (size_t axis = term.labels.size(); axis-- > 0;) {
    const size_t first = term.labels.find(term.labels[axis]);
    if (first == axis) continue;
    const auto rank = static_cast<int64_t>(term.labels.size());
    same(term.value.dim(first), term.value.dim(axis), "the sizes of a repeated label");
    // The axis `first` of the indices counts up, and they pick one element along `axis`.
    const Value size = sizes(term.value, axis, 1);
    const Value count = emit("Range", {scalar(DType::int64, 0), squeeze(size, {0}), scalar(DType::int64, 1)});
    const Value upright = reshape(count, concat({sizes(term.value, first, 1), ints(Ints(rank - 1 - first, 1))}));
    const Value indices =
        expand(upright, concat({sizes(term.value, 0, axis), ints({1}), sizes(term.value, axis + 1, rank)}));
    term.value = squeeze(emit("GatherElements", {term.value, indices}, {{"axis", axis}}), {static_cast<int64_t>(axis)});
    term.labels.erase(axis, 1);
  }
}

void sum_unneeded(Term& term, const std::string& needed) {
  const std::string summed = filter(term.labels, needed, false);
  if (!summed.empty()) term.value = reduce("ReduceSum", term.value, positions(summed, term.labels));
  term.labels = filter(term.labels, needed, true);
}

/// Arranges a term as [batch..., rows, columns], where each of the last two merges a group of labels.
Value as_matrices(const Term& term, const std::string& batch, const std::string& rows, const std::string& columns) {
  const Value x = arrange(term, batch + rows + columns);
  if (rows.size() == 1 && columns.size() == 1) return x;
  const auto merged = [&](size_t first, size_t count) {
    Value size = count == 0 ? ints({1}) : sizes(x, first, 1);
    for (size_t i = 1; i < count; ++i) size = size * sizes(x, first + i, 1);
    return size;
  };
  return reshape(x, concat({sizes(x, 0, batch.size()), merged(batch.size(), rows.size()),
                            merged(batch.size() + rows.size(), columns.size())}));
}

/// Broadcasts a term along `shared` labels to the sizes that `other` has, which also refuses sizes that disagree.
Term match_sizes(const Term& term, const Term& other, const std::string& shared) {
  Values shape;
  bool equal_already = true;
  for (size_t axis = 0; axis < term.labels.size(); ++axis) {
    const bool is_shared = has(shared, term.labels[axis]);
    const size_t there = other.labels.find(term.labels[axis]);
    shape.push_back(is_shared ? sizes(other.value, there, 1) : ints({1}));
    equal_already = equal_already && (!is_shared || term.value.dim(axis) == other.value.dim(there));
  }
  return equal_already ? term : Term{expand(term.value, concat(shape)), term.labels};
}

/// Multiplies two terms, and sums over the labels that they share and that are not needed afterwards.
Term contract(const Term& a, const Term& b, const std::string& needed) {
  const std::string shared = filter(a.labels, b.labels, true);
  const std::string batch = filter(shared, needed, true);
  const std::string summed = filter(shared, needed, false);
  const std::string left = filter(a.labels, shared, false);
  const std::string right = filter(b.labels, shared, false);
  const Value rows = as_matrices(match_sizes(a, b, summed), batch, left, summed);
  const Value columns = as_matrices(match_sizes(b, a, summed), batch, summed, right);
  Value product = summed.empty() ? rows * columns : emit("MatMul", {rows, columns});
  if (left.size() != 1 || right.size() != 1) {
    Values shape = sizes(product, 0, batch.size());
    for (const char label : left) shape.push_back(sizes(a.value, a.labels.find(label), 1));
    for (const char label : right) shape.push_back(sizes(b.value, b.labels.find(label), 1));
    product = reshape(product, concat(shape));
  }
  return {product, batch + left + right};
}

std::vector<Term> parse_inputs(const Node& node, const std::string& written, DType dtype) {
  const int64_t count = std::count(written.begin(), written.end(), ',') + 1;
  require(count == node.input_count(), "the equation has ", count, " terms, but there are ", node.input_count(),
          " inputs");
  std::vector<Term> terms;
  size_t start = 0;
  for (const Value input : node.inputs()) {
    const std::string one = written.substr(start, written.find(',', start) - start);
    start += one.size() + 1;
    const std::string labels = parse_labels(one, input.rank() - count_letters(one));
    require(static_cast<int>(labels.size()) == input.rank(), "the equation's term '", one, "' does not fit the shape ",
            input.dims());
    terms.push_back({cast(input, dtype), labels});
  }
  return terms;
}

/// Without an arrow, the output has the ellipsis and then, in order, the letters that appear once.
std::string parse_output(const std::string& equation, const std::string& input_labels) {
  int hidden = 0;
  while (has(input_labels, static_cast<char>(hidden + 1))) ++hidden;
  const size_t arrow = equation.find("->");
  if (arrow == std::string::npos) {
    std::string written = "...";
    for (char letter = 'A'; letter <= 'z'; ++letter) {
      if (std::count(input_labels.begin(), input_labels.end(), letter) == 1) written.push_back(letter);
    }
    return parse_labels(written, hidden);
  }
  std::string labels = parse_labels(equation.substr(arrow + 2), hidden);
  for (const char label : labels) {
    require(has(input_labels, label) && labels.find(label) == labels.rfind(label), "the output of the equation '",
            equation, "' has the label '", std::string(1, label), "' twice, or no input has it");
  }
  return labels;
}

Values expand_einsum(Rule& r) {
  auto equation = r.attribute<std::string>("equation");
  std::erase(equation, ' ');
  const DType dtype = r.input(0).dtype();
  const DType inner = integers.contains(dtype) ? DType::int64 : working_type(dtype);
  std::vector<Term> terms = parse_inputs(r, equation.substr(0, equation.find("->")), inner);
  const auto labels_from = [&](size_t first) {
    std::string labels;
    for (size_t i = first; i < terms.size(); ++i) labels += terms[i].labels;
    return labels;
  };
  const std::string output = parse_output(equation, labels_from(0));

  Term result;
  for (size_t i = 0; i < terms.size(); ++i) {
    const std::string needed = output + labels_from(i + 1);
    take_diagonals(terms[i]);
    sum_unneeded(terms[i], needed + result.labels);
    result = i == 0 ? terms[i] : contract(result, terms[i], needed);
  }
  return cast(arrange(result, output), dtype);
}

}  // namespace

TENON_OPS(pack) {
  pack.op("Einsum", 12)
      .doc("Sums of products of the inputs, in Einstein's notation.")
      .type("T", numbers)
      .input("Inputs", "T", param::variadic)
      .output("Output", "T")
      .required<std::string>("equation")
      .expansion(expand_einsum)
      .example(R"([2, 3, 4], [2, 4, 5] <equation = "bij,bjk->bik">)");
}

}  // namespace tenon
