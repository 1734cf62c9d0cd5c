// The replicas of this run, and the transfers among them. Only world.cpp sees MPI, and one replica never starts it.
#pragma once

#include <functional>
#include <string>

#include "tenon/sdk/dtype.hpp"

namespace tenon {

struct Place {
  int rank = 0;
  int replicas = 1;
  int neighbours = 1;  ///< the replicas that may run on this one's cores, itself included
};

/// The first call joins the replicas that mpirun or srun started, if any.
const Place& place();

/// This process's number among those that were started with it on this host.
int local_rank();

/// This replica's group: `size` ranks that are `stride` apart.
struct Group {
  static Group all() { return {1, place().replicas}; }
  int index() const { return place().rank / stride % size; }

  int stride;
  int size;
};

enum class Reduction { sum, product, min, max };

/// A collective transfer. The members compare their descriptions first, and all fail if those differ.
struct Transfer {
  const char* purpose;
  Group group;
  DType dtype;
  int64_t count;  ///< of one member's part
};

void all_reduce(const Transfer& transfer, Reduction reduction, void* data);
/// `data` has a part for each member. This member's, reduced, ends up at its start.
void reduce_scatter(const Transfer& transfer, Reduction reduction, void* data);
/// `data` has room for each member's part, and has this member's in place.
void all_gather(const Transfer& transfer, void* data);
/// `root` is an index in the group.
void broadcast_from(const Transfer& transfer, int root, void* data);

/// Keeps the messages of a graph's ops apart from the host's.
enum class Channel { graph, host };

/// Each is as in tenon/communicator.h.
void send_to(int rank, Channel channel, const void* data, size_t bytes);
void post_to(int rank, Channel channel, const void* data, size_t bytes);
void receive_from(int rank, Channel channel, void* data, size_t bytes);

struct Failure {
  int rank = -1;
  std::string message;
};

/// As in tenon/communicator.h.
Failure regroup(const std::string& message);

/// Runs transfers on a thread of their own, in order. Any other transfer waits for them, and reports their failure.
void in_background(std::function<void()> transfers);
void finish_background();

}  // namespace tenon
