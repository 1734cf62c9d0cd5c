// Takes SIGHUP as it is loaded, as UCX does under Open MPI 5.
#include <csignal>
#include <tenon/pack.hpp>

[[gnu::constructor]] static void take_hangups() {
  std::signal(SIGHUP, [](int /*number*/) {});
}

TENON_OPS(pack) { pack.option({"unused", 0}); }
