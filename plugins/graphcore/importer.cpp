// How PopART's files differ from other producers'.
#include "tenon/importer.h"

#include <cmath>
#include <span>

#include "tenon/pack.hpp"

namespace tenon {
namespace {

TenonStatus popart_dialect(void* /*user*/, TenonDialect* dialect) {
  // Its Builder gives every input such a key.
  for (const std::string_view key : std::span(dialect->metadata_keys, dialect->metadata_count)) {
    if (key.starts_with("__debug_id/input/")) dialect->packed_fields = 1;
  }
  // It imports only the domains of the main graph's nodes.
  if (dialect->default_opset == 0) dialect->default_opset = 11;
  return TENON_OK;
}

/// A row of the table below.
struct Annotation : TenonAnnotation {
  Annotation(const char* key, const char* attribute, int32_t kind)
      : TenonAnnotation{sizeof(TenonAnnotation), kind, key, attribute, nullptr, -HUGE_VAL, HUGE_VAL, 0} {}

  Annotation& one_of(const char* const* choices) {
    words = choices;
    return *this;
  }
  Annotation& from(double low, double high = HUGE_VAL) {
    least = low;
    most = high;
    return *this;
  }
  Annotation& if_declared() {
    only_if_declared = 1;
    return *this;
  }
};

const TenonAnnotation* const* popart_annotations() {
  constexpr int32_t integer = TENON_ATTRIBUTE_INT;
  constexpr int32_t string = TENON_ATTRIBUTE_STRING;
  constexpr double least_float = 0x1p-149;
  static const char* const recomputation[] = {"undefined", "checkpoint", "recompute", "recomputed", nullptr};
  static const char* const partials[] = {"FLOAT", "HALF", nullptr};
  static const char* const splits[] = {"input_channels", "reducing_dim", "output_channels", "none", nullptr};
  static const Annotation table[] = {
      Annotation("recompute", "__recompute_output_in_backward_pass", integer).one_of(recomputation).from(0, 3),
      Annotation("virtual_graph", "__ipu_number", integer).from(0),
      Annotation("pipeline_stage", "__pipeline_stage", integer).from(0),
      Annotation("execution_phase", "__execution_phase", integer),
      Annotation("comm_group", "__collectiveCommGroup", TENON_ATTRIBUTE_INTS),
      Annotation("available_memory", "__available_memory", TENON_ATTRIBUTE_FLOAT).from(least_float, 1),
      Annotation("partials_type", "__partials_type", string).one_of(partials).if_declared(),
      Annotation("conv_dithering", "__enable_conv_dithering", integer).from(0, 1).if_declared(),
      Annotation("serialize_matmul_mode", "__serialize_matmul_mode", string).one_of(splits).if_declared(),
      Annotation("serialize_matmul_factor", "__serialize_matmul_factor", integer).from(0).if_declared(),
      Annotation("serialize_matmul_precision", "__serialize_matmul_precision", integer).from(0, 1).if_declared(),
      Annotation("schedule_priority", "__schedule_priority", TENON_ATTRIBUTE_FLOAT),
      Annotation("output_tensor_location", "__output_tensor_location", TENON_ATTRIBUTE_INTS),
      Annotation("exclude_patterns", "__exclude_patterns", TENON_ATTRIBUTE_STRINGS),
      Annotation("inplace_op_names", "__inplace_op_names", TENON_ATTRIBUTE_STRINGS),
      Annotation("inplace_op_priorities", "__inplace_op_priorities", TENON_ATTRIBUTE_FLOATS),
      Annotation("outline", "__outline", TENON_ATTRIBUTE_STRINGS),
  };
  static const TenonAnnotation* list[std::size(table) + 1];
  for (size_t i = 0; i < std::size(table); ++i) list[i] = &table[i];
  return list;
}

}  // namespace

TENON_OPS(pack) {
  static const TenonImporter importer = {
      .size = sizeof importer, .dialect = popart_dialect, .annotations = popart_annotations()};
  pack.service(TENON_IMPORTER, &importer);
}

}  // namespace tenon
