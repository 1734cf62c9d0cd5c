/* The service through which a pack tells the host the habits of one producer of ONNX files. A pack offers it with
 * TenonHost.add_service, and the host asks every pack that does. The rules of abi.h hold here too. */
#ifndef TENON_IMPORTER_H
#define TENON_IMPORTER_H

/* NOLINTBEGIN(modernize-*): this header is C99. */
#include "tenon/abi.h"

#ifdef __cplusplus
extern "C" {
#endif

#define TENON_IMPORTER "tenon.importer"

/* How a file departs from the format. The host fills in the metadata and zeroes the rest, which a rule may set. */
typedef struct TenonDialect {
  uint32_t size;
  int32_t metadata_count; /* the model's */
  const char* const* metadata_keys;
  const char* const* metadata_values;
  int32_t packed_fields; /* a narrow tensor's bytes lie back to back in its typed field, not an element to an entry */
  int32_t default_opset; /* of ONNX's own domain, if the file imports none */
} TenonDialect;

/* What a file shows of a value's part in the model from which it was exported. */
enum {
  TENON_MARK_NO_WEIGHT = 1,     /* an initializer that was no parameter; it trains only if the user names it */
  TENON_MARK_LOST_GRADIENT = 2, /* no gradient passed it, which the file's nodes no longer say; training warns */
  TENON_MARK_MERGED = 3 /* one initializer for several parameters; training warns, with the reason as a remedy */
};

/* A model that is about to be trained, as its file has it. A rule reads it with the host's functions for graphs, from
 * node_info to consumers. Only inputs and initializers have types, and a node has no default attributes. */
typedef struct TenonImport TenonImport;
struct TenonImport {
  uint32_t size;
  int32_t node_count;
  int32_t initializer_count;
  const TenonNode* const* nodes; /* each after its inputs' producers, and before the nodes of its bodies */
  TenonValue* const* initializers;

  /* Each gives "" for what the file lacks. A result lives until the next call. */
  const char* (*node_name)(TenonImport*, const TenonNode*);
  const char* (*graph_metadata)(TenonImport*, const char* key);
  const char* (*node_metadata)(TenonImport*, const TenonNode*, const char* key);
  const char* (*value_metadata)(TenonImport*, const TenonValue*, const char* key);

  /* Gives an initializer a further name, which the patterns of a session file match. */
  void (*add_alias)(TenonImport*, const TenonValue* initializer, const char* alias);
  /* The user reads `reason`: "the exporter marks it as no parameter". */
  void (*mark)(TenonImport*, const TenonValue*, int32_t mark, const char* reason);
};

/* An attribute that the producer may put on a node of any op. The Builder checks it, and takes its short name. */
typedef struct TenonAnnotation {
  uint32_t size;
  int32_t type; /* TENON_ATTRIBUTE_* */
  const char* short_name;
  const char* name;         /* starts with two underscores */
  const char* const* words; /* null, or ends in null: a string is one of these, and an int may be given as one */
  double least;             /* the range of its numbers */
  double most;
  int32_t only_if_declared; /* on a node, it must be in the op's schema */
} TenonAnnotation;

/* Any part may be null. */
typedef struct TenonImporter {
  uint32_t size;
  void* user;
  /* Is asked as a file is read. No session exists yet, so a pack that only `plugins` names is not asked. */
  TenonStatus (*dialect)(void* user, TenonDialect* dialect);
  /* Is asked before the weights are chosen. */
  TenonStatus (*import_rule)(void* user, TenonImport* model);
  const TenonAnnotation* const* annotations; /* ends in null */
} TenonImporter;

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
