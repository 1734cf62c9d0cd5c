// Pooling. As with convolution, ONNX's ops move their channels last and hand over to ops that have the kernels.
#include <cmath>

#include "plugins/common/images.hpp"
#include "plugins/common/index_arithmetic.hpp"
#include "plugins/common/thread_work.hpp"
#include "plugins/nn/pooling/kernels.hpp"

namespace tenon {
namespace {

/// Without kernel_shape, the window is the whole image.
Dims kernel_of(const Signature& s) {
  return s.has_attribute("kernel_shape") ? s.attribute<Ints>("kernel_shape") : spatial_dims(s.input(0));
}

Dims pooled_dims(const Infer& c) {
  const TypeView x = c.input(0);
  const Dims image = spatial_dims(x);
  const Dims positions = window_positions(c, image, kernel_of(c));
  return Dims{x.dim(0)}
      .append(c.has_attribute("kernel_shape") ? positions : Dims::filled(image.size(), 1))
      .append({x.dim(-1)});
}

/// For the ops that take X and then tensors of the pooled shape.
void expect_pooled(const Infer& c) {
  for (int i = 1; i < c.input_count(); ++i) c.expect(i, "a pooled input", pooled_dims(c));
}

Pool pool_of(const Prepare& p) {
  PoolKind kind = PoolKind::maximum;
  if (p.has_attribute("count_include_pad")) {
    kind = p.attribute<bool>("count_include_pad") ? PoolKind::average_with_padding : PoolKind::average;
    if (p.attribute<bool>("sums")) kind = PoolKind::sum;
  }
  return {make_window(p, p.input(0).size(0), spatial_dims(p.input(0)), kernel_of(p)), p.input(0).size(-1), kind};
}

template <class T>
Run prepare_pool(Prepare& p) {
  return [pool = pool_of(p)](Call& call) {
    const Window& window = pool.window;
    parallel_for(window.images() * window.output_pixels(), ceil_div(min_thread_elements, window.taps() * pool.channels),
                 [&](int64_t begin, int64_t end) {
                   pool_kernels(T{}).forward(pool, {begin, end}, call.in<T>(0), call.out<T>(0));
                 });
  };
}

template <class T>
Run prepare_pool_gradient(Prepare& p) {
  return [pool = pool_of(p)](Call& call) {
    for_slabs(pool.window, pool.channels, [&](int64_t image, Span slab) {
      pool_kernels(T{}).backward(pool, image, slab, call.in<T>(0), call.in<T>(2), call.in<T>(1), call.out<T>(0));
    });
  };
}

/// A pixel's number when the first axis of its image runs fastest.
int64_t column_major(const Window& window, int64_t pixel) {
  int64_t index = 0;
  for (auto axis = window.axes().rbegin(); axis != window.axes().rend(); ++axis) {
    index = index * axis->input + pixel % axis->input;
    pixel /= axis->input;
  }
  return index;
}

template <class T>
Run prepare_indices(Prepare& p) {
  return [pool = pool_of(p), reversed = p.attribute<bool>("storage_order")](Call& call) {
    const Window& window = pool.window;
    const T* x = call.in<T>(0);
    const T* y = call.in<T>(1);
    int64_t* indices = call.out<int64_t>(0);
    std::fill_n(indices, call.output(0).count(), -1);
    window.for_lines(0, window.images() * window.output_pixels(), [&](const Window::Line& line) {
      for (int64_t column = line.columns.begin; column < line.columns.end; ++column) {
        const int64_t output = (line.first_pixel + column) * pool.channels;
        window.for_taps(line, column, [&](int64_t /*tap*/, int64_t pixel) {
          const int64_t within = reversed ? column_major(window, pixel) : pixel - line.image_start;
          for (int64_t c = 0; c < pool.channels; ++c) {
            const T value = x[pixel * pool.channels + c];
            if (indices[output + c] >= 0 || (value != y[output + c] && !std::isnan(value))) continue;
            indices[output + c] = line.image_start * pool.channels + c * window.input_pixels() + within;
          }
        });
      }
    });
  };
}

int rank_of(const Rule& r) { return static_cast<int>(r.attribute<Ints>("kernel_shape").size()) + 2; }

Values max_pool(Rule& r) {
  const int rank = rank_of(r);
  const DType dtype = r.input(0).dtype();
  const Value x = cast(to_channels_last(r.input(0), rank), floats.contains(dtype) ? dtype : DType::float32);
  const Value y = emit("ai.tenon.ChannelsLastMaxPool", {x}, r.attributes({"storage_order"}));
  Values results = to_channels_first(cast_codes(y, dtype), rank);
  if (r.output(1)) results.push_back(to_channels_first(emit("ai.tenon.MaxPoolIndices", {x, y}, r.attributes()), rank));
  return results;
}

Value average_pool(const Rule& r, Value x, const Attributes& attributes) {
  const int rank = rank_of(r);
  return to_channels_first(emit("ai.tenon.ChannelsLastAveragePool", {to_channels_last(x, rank)}, attributes), rank);
}

Values lp_pool(Rule& r) {
  Attributes attributes = r.attributes({"p"});
  attributes.emplace_back("sums", 1);
  return lp_norm(r.input(0), r.attribute<int>("p"), [&](Value powers) { return average_pool(r, powers, attributes); });
}

/// Reduces all axes but the batch and the channels.
Value reduce_images(const char* op, Value x) {
  if (x.has_rank()) require(x.rank() >= 2, "X has the shape ", x.dims(), ", but needs a batch and channels");
  const Value rank = x.has_rank() ? scalar(DType::int64, x.rank()) : emit("Size", {shape_of(x)});
  const Value axes = emit("Range", {scalar(DType::int64, 2), rank, scalar(DType::int64, 1)});
  return emit(op, {x, axes}, {{"noop_with_empty_axes", 1}});
}

/// Unlike ReduceMax, it gives the whole gradient to the first maximum.
Values global_max_pool(Rule& r) {
  const Value x = r.input(0);
  const bool is_image = x.has_rank() && x.rank() >= 3;
  const int rank = is_image ? x.rank() : 3;
  const Value image = to_channels_last(is_image ? x : merge_axes(x, 2), rank);
  const Value y = to_channels_first(emit("ai.tenon.ChannelsLastMaxPool", {image}), rank);
  return is_image ? y : reshape(y, concat({shape_of(x, 0, 2), full_like(shape_of(x, 2), 1)}));
}

/// The indices count the elements of the output, as those of MaxPool count its input's.
Values max_unpool(Rule& r) {
  const Value x = r.input(0);
  const int axes = rank_of(r) - 2;
  window_positions(r, unknown_dims(axes), r.attribute<Ints>("kernel_shape"));
  Value shape = r.input(2);
  if (!shape) {
    const Value pads = ints(r.attribute_or("pads", Ints(2 * axes)));
    const Value covered =
        (shape_of(x, 2) - 1) * ints(r.attribute_or("strides", Ints(axes, 1))) + ints(r.attribute<Ints>("kernel_shape"));
    shape = concat({shape_of(x, 0, 2), covered - slice(pads, 0, 0, axes) - slice(pads, 0, axes, 2 * axes)});
  }
  const Value zeros = expand(scalar(x.dtype(), 0), reduce("ReduceProd", shape, {0}, true));
  const Value indices = merge_axes(reshape(r.input(1), shape_of(x)), 0);
  return reshape(emit("ScatterElements", {zeros, indices, merge_axes(x, 0)}), shape);
}

// A pool's gradient is linear in dY, and its adjoint pools again: by the same means, or at the same maxima.

void average_second_gradient(Gradient& g) {
  g.set(1, emit("ai.tenon.ChannelsLastAveragePool", {g.output_grad(0)}, g.attributes()));
}

void maximum_second_gradient(Gradient& g) {
  const Value x = g.input(0);
  const Value indices = emit("ai.tenon.MaxPoolIndices", {x, g.input(2)}, g.attributes());
  const Value elements = merge_axes(to_channels_first(g.output_grad(0), x.rank()), 0);
  g.zero(0);
  g.set(1, where(indices >= 0, gather(elements, indices), 0));  // a window in the padding has the index -1
  g.zero(2);
}

Op pool_schema(Op op, uint32_t input_flags = 0) {
  return with_window(op).attribute("ceil_mode", 0).input("X", "T", input_flags);
}

Op with_divisor(Op op) { return op.attribute("count_include_pad", 0).attribute("sums", 0); }

void add_pool(Op op, const char* gradient_op) {
  op.output("Y", "T")
      .type("T", floats)
      .shape([](Infer& c) { c.set(0, pooled_dims(c)); })
      .gradient([=](Gradient& g) {
        Values inputs{g.input(0), g.output_grad(0)};
        if (!g.has_attribute("sums")) inputs.push_back(g.output(0));
        g.set(0, emit(gradient_op, inputs, g.attributes()));
      })
      .kernel<float>(prepare_pool<float>)
      .kernel<double>(prepare_pool<double>);
}

Op add_pool_gradient(Op op) {
  return op.input("dY", "T")
      .output("dX", "T")
      .type("T", floats)
      .shape([](Infer& c) {
        expect_pooled(c);
        like_input(c);
      })
      .kernel<float>(prepare_pool_gradient<float>)
      .kernel<double>(prepare_pool_gradient<double>);
}

void add_channels_last_ops(const Pack& pack) {
  const auto internal = [&](const char* name, const char* doc, uint32_t input_flags = 0) {
    return pool_schema(pack.op("ai.tenon", name, 1).doc(doc), input_flags);
  };
  add_pool(internal("ChannelsLastMaxPool", "MaxPool of X [N, ..., C]; without kernel_shape, over whole images."),
           "ai.tenon.MaxPoolGrad");
  add_pool(with_divisor(internal("ChannelsLastAveragePool", "AveragePool of X [N, ..., C], or the windows' sums.")),
           "ai.tenon.AveragePoolGrad");
  add_pool_gradient(internal("MaxPoolGrad", "The gradient of ChannelsLastMaxPool."))
      .input("Y", "T")
      .gradient(maximum_second_gradient);
  add_pool_gradient(
      with_divisor(internal("AveragePoolGrad", "The gradient of ChannelsLastAveragePool.", param::shape_only)))
      .gradient(average_second_gradient);

  internal("MaxPoolIndices", "Where the maxima of ChannelsLastMaxPool lie in a channels-first X.")
      .input("Y", "T")
      .output("Indices", DType::int64)
      .type("T", floats)
      .attribute("storage_order", 0)
      .shape([](Infer& c) {
        expect_pooled(c);
        c.set(0, pooled_dims(c));
      })
      .kernel<float>(prepare_indices<float>)
      .kernel<double>(prepare_indices<double>);
}

Op global_schema(const Pack& pack, const char* name, int since) {
  return pack.op(name, since).input("X", "T").output("Y", "T").type("T", floats);
}

}  // namespace

TENON_OPS(pack) {
  add_channels_last_ops(pack);

  pool_schema(pack.op("MaxPool", 1))
      .doc("The maximum of each window, and where in X it first occurs.")
      .output("Y", "T")
      .output("Indices", DType::int64, param::optional)
      .type("T", floats | DType::int8 | DType::uint8)
      .attribute("storage_order", 0)
      .expansion(max_pool)
      .example("[2, 3, 6, 7] -> 2 <kernel_shape = [3, 2], strides = [2, 1]>");

  pool_schema(pack.op("AveragePool", 1))
      .doc("The mean of each window.")
      .output("Y", "T")
      .type("T", floats)
      .attribute("count_include_pad", 0)
      .expansion([](Rule& r) { return average_pool(r, r.input(0), r.attributes()); })
      .example("[2, 3, 6, 7] <kernel_shape = [3, 2], pads = [1, 0, 1, 1]>");

  pool_schema(pack.op("LpPool", 2))
      .doc("The p-norm of each window.")
      .output("Y", "T")
      .type("T", floats)
      .attribute("p", 2)
      .expansion(lp_pool)
      .example("[2, 3, 6, 7] <kernel_shape = [3, 2]>");

  global_schema(pack, "GlobalAveragePool", 1).doc("The mean of each channel of each image.").expansion([](Rule& r) {
    return reduce_images("ReduceMean", r.input(0));
  });
  global_schema(pack, "GlobalMaxPool", 1).doc("The maximum of each channel of each image.").expansion(global_max_pool);
  global_schema(pack, "GlobalLpPool", 2)
      .doc("The p-norm of each channel of each image.")
      .attribute("p", 2)
      .expansion([](Rule& r) {
        return lp_norm(r.input(0), r.attribute<int>("p"),
                       [](Value powers) { return reduce_images("ReduceSum", powers); });
      });

  pack.op("MaxUnpool", 9)
      .doc("Puts pooled values back where MaxPool found them, with zeros elsewhere.")
      .input("X", "T1")
      .input("I", DType::int64)
      .input("output_shape", DType::int64, param::optional)
      .output("output", "T1")
      .type("T1", floats)
      .required<Ints>("kernel_shape")
      .optional<Ints>("strides")
      .optional<Ints>("pads")
      .expansion(max_unpool)
      .example("[1, 1, 2, 2], [1, 1, 2, 2]{0, 3, 9, 14} <kernel_shape = [2, 2], strides = [2, 2]>");
}

}  // namespace tenon
