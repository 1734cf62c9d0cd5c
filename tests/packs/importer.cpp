// Knows a producer that says in its metadata which initializers are tables, and what it calls the others.
#include <cstdlib>
#include <tenon/pack.hpp>
#include <tenon/sdk/importer.hpp>

static void read_roles(const tenon::Import& model) {
  for (const tenon::Value initializer : model.initializers()) {
    const std::string role = model.metadata(initializer, "acme.role");
    tenon::require(role != "secret", "'", initializer.name(), "' may not be trained");
    if (role == "table") model.mark_no_weight(initializer, "it is a table");
    if (!role.empty()) model.add_alias(initializer, role);
  }
}

TENON_OPS(pack) {
  static TenonImporter importer = tenon::importer_of<read_roles>();
  if (std::getenv("TENON_TEST_FAULT") != nullptr) importer.size = 0;
  pack.service(TENON_IMPORTER, &importer);
}
