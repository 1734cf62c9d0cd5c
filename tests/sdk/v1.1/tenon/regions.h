/* The service through which a pack takes whole parts of a graph, and compiles them for a library or a chip. A pack
 * offers it with TenonHost.add_service. The rules of abi.h hold here too, and docs/regions.md is the tutorial. */
#ifndef TENON_REGIONS_H
#define TENON_REGIONS_H

/* NOLINTBEGIN(modernize-*): this header is C99. */
#include "tenon/abi.h"

#ifdef __cplusplus
extern "C" {
#endif

#define TENON_REGION_COMPILER "tenon.region_compiler"

/* Nodes that one pack has claimed, as a graph of their own, which it reads with the host's functions from node_info to
 * consumers. An operand is one of `inputs`, a constant, or an output of an earlier node. Sizes may be unknown. */
typedef struct TenonRegion TenonRegion;
struct TenonRegion {
  uint32_t size;
  int32_t node_count;
  int32_t input_count;
  int32_t output_count;
  const TenonNode* const* nodes; /* each after its inputs' producers */
  TenonValue* const* inputs;     /* in the order of TenonCall.inputs; none is a constant */
  TenonValue* const* outputs;    /* in the order of TenonCall.outputs */
  const TenonEditor* editor;     /* only for TenonHost.option */
  /* Appends to the compiled form. */
  TenonStatus (*write)(TenonRegion*, const void* bytes, size_t count);
};

typedef struct TenonRegionCompiler {
  uint32_t size;
  const char* device; /* of the sessions that it serves, whose memory the operands are in: "cpu", or one that it adds */
  /* Null, or all that the compiled form depends on besides the region and the pack's name, version and options: the
   * version of a library, or the model of a chip. */
  const char* target;
  void* user;
  /* Sets `claimed` if it can run the node, for whatever values its unknown sizes take. `editor` is for options. */
  TenonStatus (*claims)(void* user, const TenonEditor* editor, const TenonNode* node, int32_t* claimed);
  /* Writes all that a run needs, the constants too: the host keeps those bytes on disk, and frees the weights. */
  TenonStatus (*compile)(void* user, TenonRegion* region);
  /* Makes what runs of such bytes, which are aligned to 64 and last until it is released. The stream is null on the
   * CPU. If it fails on bytes from the disk, the region is compiled again. */
  TenonStatus (*load)(void* user, void* stream, const void* bytes, size_t count, void** loaded);
  void (*release)(void* loaded);
  /* As a kernel's, for each set of shapes. The host has inferred and checked those of the outputs. */
  TenonStatus (*prepare)(void* loaded, TenonCall* call, TenonPrepared* prepared);
} TenonRegionCompiler;

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
