/* Needs a newer version of the interface than the host has. */
#include <tenon/abi.h>

TenonStatus tenon_pack_entry(const TenonHost* host, TenonPack* pack) {
  host->describe_pack(pack, "from_the_future", "1.0", TENON_ABI_MAJOR, 99);
  return TENON_OK;
}
