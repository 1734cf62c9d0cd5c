#include "rules.hpp"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

void import_pytorch(const Import& model) {
  read_parameter_marks(model);
  recover_names(model);
  find_lost_gradients(model);
  find_merged_parameters(model);
}

}  // namespace

TENON_OPS(pack) {
  static const TenonImporter importer = importer_of<import_pytorch>();
  pack.service(TENON_IMPORTER, &importer);
}

}  // namespace tenon
