// Checking what one pack gives one op.
#pragma once

#include <functional>
#include <string>

#include "tenon/trial.hpp"

namespace tenon::checking {

/// Where the checks say what they do and find. A part is a thing that a pack offers, in the report's words.
class Findings {
 public:
  virtual ~Findings() = default;

  virtual void trying(const std::string& what) = 0;
  virtual void fault(const std::string& message) = 0;
  virtual void has_part(const std::string& part, const std::string& why_unchecked) = 0;
  virtual void checked(const std::string& part) = 0;
};

/// The pack, and the settings of the sessions in which it is tried.
struct Subject {
  const PackInfo& pack;
  const Catalog& catalog;
  Workbench on_cpu;
  Workbench without_pack;
  std::vector<Workbench> on_devices;  ///< that it has kernels for, and that are present
  bool is_quick = false;
};

/// "com.acme.Cube-1"
std::string versioned_name(const Schema& op);
std::string kernel_part(const Schema& op, const KernelInfo& kernel);
std::string gradient_part(const Schema& op);
std::string expansion_part(const Schema& op);
std::string rewrite_part(const std::string& name);

/// Runs the op's examples, those that its schema suggests, and their variations, through every check that applies. For
/// an op to which the pack gives nothing itself, that is only the pack's devices, on which the op's gradient or
/// expansion may run.
void check_op(const Subject& subject, const OpInfo& op, bool devices_only, Findings& findings);

}  // namespace tenon::checking
