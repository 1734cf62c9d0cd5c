// The processes that run or train one model together.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tenon/communicator.h"
#include "tenon/session.hpp"

namespace tenon {

/// This process's place among them, and what they tell each other outside a graph. Every replica makes the same calls
/// of sum(), broadcast() and agree(), in the same order.
class Replicas {
 public:
  using Texts = std::map<std::string, std::string>;

  /// This process alone.
  Replicas() = default;
  /// Those that mpirun or srun started; otherwise, or if no pack offers a communicator, this process alone.
  static Replicas join(const SessionOptions& options);
  /// Runs a command as `count` replicas on this host, and returns its exit status.
  static int launch(const SessionOptions& options, int count, const std::vector<std::string>& command);

  int rank() const { return rank_; }
  int count() const { return count_; }
  /// Replica 0 writes the logs and files.
  bool leads() const { return rank_ == 0; }
  /// `options.threads`, or by default an equal share of the cores that this replica may use.
  int threads(const SessionOptions& options) const;

  /// Elementwise, over all replicas. `purpose` names it in errors.
  std::vector<double> sum(const char* purpose, std::vector<double> numbers) const;
  /// Returns replica 0's.
  Tensors broadcast(const Tensors& tensors) const;
  Texts broadcast(const Texts& texts) const;
  /// Fails on every replica unless all have the same facts, and names the first that differs.
  void agree(const Texts& facts) const;

  struct Failure {
    int rank;
    std::string message;
  };
  /// After an error, which may be this replica's alone: fails the calls in which the others wait, and returns when each
  /// has called this too. Gives the failure that caused the others, or nothing if the communicator cannot do this.
  std::optional<Failure> regroup(const std::string& message) const;

  /// The first may wait for the receiver; the second copies the tensors and returns at once.
  void send(int to, const Tensors& tensors) const;
  void post(int to, const Tensors& tensors) const;
  Tensors receive(int from) const;

 private:
  const TenonCommunicator* communicator_ = nullptr;
  int32_t rank_ = 0;
  int32_t count_ = 1;
  int32_t neighbours_ = 1;  ///< the replicas that may run on its cores, itself included
};

}  // namespace tenon
