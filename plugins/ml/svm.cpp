// Support vector machines, in libsvm's layout. Their products are in float64, since scores and distances are small
// differences of large ones.
#include <cmath>
#include <numeric>

#include "plugins/ml/rules.hpp"

namespace tenon {
namespace {

Value wide_list(const Rule& r, const char* name, const Shape& shape) {
  return float_list(r, name, DType::float64, shape);
}

/// Each row of a with each row of b.
Value row_products(Value a, Value b) { return emit("MatMul", {a, transpose(b, {1, 0})}); }

/// factor |a - b|^2 for each row of a and each of b, as one product: [a, |a|^2, 1] with factor [-2 b, 1, |b|^2].
Value squared_distances(Value a, Value b, double factor) {
  const Value a_squared = reduce("ReduceSum", a * a, {1}, true);
  const Value b_squared = reduce("ReduceSum", b * b, {1}, true);
  return row_products(concat({a, a_squared, full_like(a_squared, 1)}, 1),
                      factor * concat({-2 * b, full_like(b_squared, 1), b_squared}, 1));
}

/// [rows, vectors]. The radial kernel's are at most 1, and float32 is enough for them.
Value kernel_values(const Rule& r, Value vectors) {
  const Floats parameters = r.attribute_or("kernel_params", Floats(3));
  require(parameters.size() == 3, "kernel_params is ", parameters, ", but gamma, coef0 and degree are expected");
  const double gamma = parameters[0];
  const auto kernel = r.attribute<std::string_view>("kernel_type");
  const Value x = feature_rows(r.input(0), DType::float64);
  if (kernel == "RBF") return emit("Exp", {cast(squared_distances(x, vectors, -gamma), DType::float32)});
  const Value products = row_products(x, vectors);
  if (kernel == "LINEAR") return products;
  const Value affine = products * gamma + parameters[1];
  return kernel == "POLY" ? emit("Pow", {affine, scalar(DType::float64, parameters[2])}) : emit("Tanh", {affine});
}

/// For each row of `coefficients`, its sum of kernel values.
Value kernel_sums(const Rule& r, Value vectors, Value coefficients) {
  const Value kernel = kernel_values(r, vectors);
  return cast(row_products(kernel, cast(coefficients, kernel.dtype())), DType::float64);
}

/// Without support vectors, the coefficients are those of the features.
Value primal_scores(const Rule& r, int64_t count) {
  return row_products(feature_rows(r.input(0), DType::float64), wide_list(r, "coefficients", {count, -1})) +
         wide_list(r, "rho", {-1});
}

Values expand_svm_regressor(Rule& r) {
  const auto vector_count = r.attribute<int64_t>("n_supports");
  require(vector_count >= 0, "n_supports is ", vector_count);
  Value y;
  if (vector_count == 0) {
    y = primal_scores(r, 1);
  } else {
    const Value vectors = wide_list(r, "support_vectors", {vector_count, -1});
    y = kernel_sums(r, vectors, wide_list(r, "coefficients", {1, vector_count})) + wide_list(r, "rho", {1});
  }
  if (r.attribute<bool>("one_class")) y = where(y > 0, 1, scalar(y.dtype(), -1));
  return final_scores(r, y);
}

/// The two classes of each contest, in the order (0, 1), (0, 2), ..., (1, 2), ...
struct Contests {
  explicit Contests(int64_t classes) {
    for (int64_t i = 0; i < classes; ++i) {
      for (int64_t j = i + 1; j < classes; ++j) {
        first.push_back(i);
        second.push_back(j);
      }
    }
  }

  Ints first;
  Ints second;
};

/// A support vector has a coefficient for each class but its own. A contest sums those of both its classes.
Value contest_scores(const Rule& r, const Ints& counts) {
  const int64_t classes = std::ssize(counts);
  Dim total = 0;
  for (const int64_t count : counts) {
    require(count >= 0, "vectors_per_class is ", counts);
    total = total + count;
  }
  const Value rho = wide_list(r, "rho", {classes * (classes - 1) / 2});
  const Value vectors = wide_list(r, "support_vectors", {total.raw(), -1});
  const Value coefficients = wide_list(r, "coefficients", {classes - 1, total.raw()});
  Values by_class;
  for (int64_t c = 0, start = 0; c < classes; start += counts[c++]) {
    const int64_t end = start + counts[c];
    by_class.push_back(kernel_sums(r, slice(vectors, 0, start, end), slice(coefficients, 1, start, end)));
  }
  const Value sums = concat(by_class, 1);
  const Contests contests(classes);
  const Value first = ints(contests.first);
  const Value second = ints(contests.second);
  const Value others = ints({classes - 1});
  return gather(sums, first * others + second - 1, 1) + gather(sums, second * others + first, 1) + rho;
}

/// How many contests each class wins. A positive score is a win of the first.
Value count_votes(Value scores, int64_t classes) {
  const Contests contests(classes);
  const Value winners = where(scores > 0, ints(contests.first), ints(contests.second));
  const Value none = expand(scalar(DType::int64, 0), concat({axis_size(scores, 0), ints({classes})}));
  return emit("ScatterElements", {none, winners, full_like(winners, 1)}, {{"axis", 1}, {"reduction", "add"}});
}

/// Platt's sigmoid gives the first class's chance in each contest.
Value class_probabilities(const Rule& r, Value scores, int64_t classes) {
  constexpr double least = 1e-7;
  const Shape contests = {classes * (classes - 1) / 2};
  const Value chances =
      emit("Sigmoid", {-(scores * wide_list(r, "prob_a", contests) + wide_list(r, "prob_b", contests))});
  const Value bounded = emit("Clip", {chances, scalar(DType::float64, least), scalar(DType::float64, 1 - least)});
  return emit("ai.tenon.CoupleClasses", {bounded}, {{"classes", classes}});
}

Values expand_svm_classifier(Rule& r) {
  const Handle labels = class_labels(r, "classlabels_ints");
  const int64_t classes = labels.count();
  const Ints counts = r.attribute_or("vectors_per_class", Ints());
  if (std::ranges::count(counts, 0) == std::ssize(counts)) {
    const Value scores = primal_scores(r, classes);
    return {best_labels(labels, scores), final_scores(r, scores)};
  }
  require(std::ssize(counts) == classes && classes > 1, "vectors_per_class is ", counts, " for ", classes, " classes");
  Value scores = contest_scores(r, counts);
  const Value best = best_labels(labels, count_votes(scores, classes));
  if (!r.attribute_or("prob_a", Floats()).empty()) {
    scores = class_probabilities(r, scores, classes);
  } else if (classes == 2) {
    scores = concat({-scores, scores}, 1);
  }
  return {best, final_scores(r, scores)};
}

/// The second method of Wu, Lin and Weng (2004): minimizes p^T Q p, with p summing to 1, one class at a time. It stops
/// where libsvm does, since that shows in the third digit.
void couple_classes(const double* chances, int64_t k, double* q, double* p) {
  std::fill_n(q, k * k, 0);
  for (int64_t i = 0; i < k; ++i) {
    for (int64_t j = i + 1; j < k; ++j) {
      const double win = *chances++;
      q[i * k + i] += (1 - win) * (1 - win);
      q[j * k + j] += win * win;
      q[i * k + j] = q[j * k + i] = -win * (1 - win);
    }
  }
  const auto row_times_p = [&](int64_t i) { return std::inner_product(p, p + k, q + i * k, 0.0); };
  const auto objective = [&] {
    double sum = 0;
    for (int64_t i = 0; i < k; ++i) sum += p[i] * row_times_p(i);
    return sum;
  };
  const double tolerance = 0.005 / static_cast<double>(k);
  std::fill_n(p, k, 1 / static_cast<double>(k));
  for (int64_t sweep = 0; sweep < std::max<int64_t>(100, k); ++sweep) {
    double level = objective();
    bool is_settled = true;
    for (int64_t i = 0; i < k; ++i) is_settled = is_settled && std::abs(row_times_p(i) - level) < tolerance;
    if (is_settled) return;
    for (int64_t i = 0; i < k; ++i) {
      const double slope = row_times_p(i);
      const double step = (level - slope) / q[i * k + i];
      p[i] += step;
      std::for_each_n(p, k, [&](double& share) { share /= 1 + step; });
      level = (level + step * (2 * slope + step * q[i * k + i])) / ((1 + step) * (1 + step));
    }
  }
}

void infer_couple_classes(Infer& c) {
  const auto classes = c.attribute<int64_t>("classes");
  require(classes > 1, "classes is ", classes, ", but must be at least 2");
  c.expect(0, "chances", {Dim(), Dim(classes) * (classes - 1) / 2});
  c.set(0, {c.dims(0, "chances", 2)[0], classes});
}

void run_couple_classes(Call& call) {
  constexpr int64_t thread_contests = 256;  // fewer are done faster than another thread starts
  const int64_t classes = call.output(0).size(1);
  const int64_t contests = call.input(0).size(1);
  parallel_for(call.input(0).size(0), ceil_div(thread_contests, contests), [&](int64_t begin, int64_t end) {
    Floats q(classes * classes);
    for (int64_t row = begin; row < end; ++row) {
      couple_classes(call.in<double>(0) + row * contests, classes, q.data(), call.out<double>(0) + row * classes);
    }
  });
}

Values expand_distances(Rule& r) {
  const Value squared = squared_distances(cast(r.input(0), DType::float64), cast(r.input(1), DType::float64), 1);
  const Value bounded = emit("Relu", {squared});
  return cast(r.attribute<std::string_view>("metric") == "euclidean" ? emit("Sqrt", {bounded}) : bounded,
              r.input(0).dtype());
}

Op svm_op(const Pack& pack, const char* name) {
  return with_post_transform(ml_op(pack, name))
      .input("X", feature_types)
      .choice("kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"})
      .optional<Floats>("kernel_params")
      .optional<Floats>("support_vectors")
      .required<Floats>("coefficients")
      .required<Floats>("rho");
}

}  // namespace

TENON_OPS(pack) {
  with_class_labels(svm_op(pack, "SVMClassifier"), "classlabels_ints")
      .doc("The class that wins most pairwise contests, and the contests' scores or the classes' probabilities.")
      .output("Y", DType::string | DType::int64)
      .output("Z", DType::float32)
      .optional<Ints>("vectors_per_class")
      .optional<Floats>("prob_a")
      .optional<Floats>("prob_b")
      .expansion(expand_svm_classifier)
      .example("[3, 2] <coefficients = [1.0, 2.0, -1.0, 0.5], rho = [0.5], classlabels_ints = [0, 1]>");

  svm_op(pack, "SVMRegressor")
      .doc("A weighted sum of kernel values, or with `one_class` its sign.")
      .output("Y", DType::float32)
      .attribute("n_supports", 0)
      .attribute("one_class", 0)
      .expansion(expand_svm_regressor)
      .example("[3, 2] <coefficients = [1.0, 2.0], rho = [0.5]>");

  pack.op("com.microsoft", "CDist", 1)
      .doc("The distance from each row of A to each row of B, as exports of nearest neighbours may have it.")
      .type("T", DType::float32 | DType::float64)
      .input("A", "T")
      .input("B", "T")
      .output("C", "T")
      .choice("metric", {"sqeuclidean", "euclidean"})
      .expansion(expand_distances)
      .example("[3, 2], [4, 2]");

  pack.op("ai.tenon", "CoupleClasses", 1)
      .doc("The probabilities of classes, from the first's chance in each pair of them.")
      .input("chances", DType::float64)
      .output("probabilities", DType::float64)
      .required<int64_t>("classes")
      .shape(infer_couple_classes)
      .kernel(DType::float64, run_couple_classes)
      .example("[5, 3] in 0.1..0.9 <classes = 3>");
}

}  // namespace tenon
