// From the attributes and annotations that a builder's user writes to those of a source graph, and back.
#pragma once

#include "core/builder/draft.hpp"

namespace tenon::building {

/// For a node of `user`, in the type that the op's schema gives it where the value allows. `op` may be null.
ir::Attribute convert_attribute(const NodeAttribute& given, const OpEntry* op, const Draft& draft, const Block& user);

/// Checks an annotation that is given by its short or its full name. `op` is null for a scope's.
ir::Attribute convert_annotation(const NodeAttribute& given, const OpEntry* op, const Registry& registry);

NodeAttribute to_node_attribute(const ir::Attribute& attribute);

/// Replaces the attribute of that name, or adds it.
void put(std::vector<ir::Attribute>& attributes, ir::Attribute attribute);

}  // namespace tenon::building
