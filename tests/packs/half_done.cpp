// Registers one good op, and then one whose schema is wrong.
#include <tenon/pack.hpp>

TENON_OPS(pack) {
  pack.op("com.test", "Fine", 1).input("x", tenon::floats).output("y", tenon::floats).expansion([](tenon::Rule& r) {
    return r.input(0);
  });
  pack.op("com.test", "Wrong", 1).input("x", "Undeclared");
}
