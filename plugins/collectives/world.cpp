#include "plugins/collectives/world.hpp"

#include <mpi.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <climits>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <optional>
#include <thread>
#include <utility>

#include "plugins/collectives/watchdog.hpp"

namespace tenon {
namespace {

/// MPI counts in ints, so longer runs go in pieces of this many elements.
constexpr int64_t longest_piece = int64_t{1} << 30;
/// MPI moves a message only during a call, so a thread that waits, or has posted one, makes a call this often.
constexpr std::chrono::microseconds progress_interval(100);
/// Replicas that are in step arrive within this time of each other, and waking from a sleep would add to it.
constexpr std::chrono::microseconds longest_spin(1000);

void check(int status) {
  if (status == MPI_SUCCESS) return;
  char message[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(status, message, &length);
  fail("MPI failed: ", std::string(message));
}

bool has_other_replicas() {
  if (const char* size = std::getenv("OMPI_COMM_WORLD_SIZE")) return std::string_view(size) != "1";
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  const bool has_launcher = std::getenv("PMIX_RANK") != nullptr || std::getenv("PMI_RANK") != nullptr;
  return has_launcher && (tasks == nullptr || std::string_view(tasks) != "1");
}

MPI_Datatype arithmetic_type(DType dtype) {
  switch (dtype) {
    case DType::float32: return MPI_FLOAT;
    case DType::float64: return MPI_DOUBLE;
    case DType::int32: return MPI_INT32_T;
    case DType::uint32: return MPI_UINT32_T;
    case DType::int64: return MPI_INT64_T;
    case DType::boolean: return MPI_UINT8_T;
    default: fail("elements of ", dtype, " cannot be reduced");
  }
}

MPI_Datatype moved_type(DType dtype) {
  const int64_t size = size_of(dtype);
  return size == 8 ? MPI_UINT64_T : size == 4 ? MPI_UINT32_T : size == 2 ? MPI_UINT16_T : MPI_UINT8_T;
}

MPI_Op operation(Reduction reduction) {
  const MPI_Op operations[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX};
  return operations[static_cast<int>(reduction)];
}

int whole_count(const Transfer& transfer) {
  require(transfer.count <= INT_MAX / transfer.group.size, transfer.group.size, " parts of ", transfer.count,
          " elements are more than MPI's limit of ", INT_MAX, " in all");
  return static_cast<int>(transfer.count);
}

/// Calls f(offset, count) at least once.
template <class F>
void for_each_piece(int64_t count, F f) {
  for (int64_t first = 0; first == 0 || first < count; first += longest_piece) {
    f(first, static_cast<int>(std::min(longest_piece, count - first)));
  }
}

/// Made once, and never destroyed: its threads outlive main().
class World {
 public:
  static World& get() {
    static auto* const world = new World;
    return *world;
  }

  /// Calls f with MPI to itself, after the background's transfers.
  template <class F>
  void call(const char* purpose, F f) {
    if (std::this_thread::get_id() != background_) finish_background();
    const std::lock_guard lock(mpi_mutex_);
    const Watchdog::Wait wait(watchdog_, place.rank, purpose);
    f();
  }

  /// Calls f with the group's communicator, once its members agree. `variant` is a reduction or a root.
  template <class F>
  void collective(const Transfer& transfer, int variant, F f) {
    call(transfer.purpose, [&] {
      MPI_Comm members = communicator(transfer.group);
      agree(transfer, variant, members);
      f(members);
    });
  }

  /// Waits until test(&done) sets its flag. MPI's own waits either spin, which starves whatever shares the core, or
  /// yield, which loses a whole time slice to it. The background thread does share a core, and never spins.
  template <class Test>
  void poll(Test test) {
    const auto start = std::chrono::steady_clock::now();
    const bool spins = std::this_thread::get_id() != background_;
    int done = 0;
    for (check(test(&done)); done == 0; check(test(&done))) {
      if (spins && std::chrono::steady_clock::now() - start <= longest_spin) continue;
      heed_alarms();
      std::this_thread::sleep_for(progress_interval);
    }
  }

  void post(int rank, int tag, const std::byte* data, int bytes) {
    Posted& message = posted_.emplace_back(Posted{{data, data + bytes}});
    check(MPI_Isend(message.data.data(), bytes, MPI_BYTE, rank, tag, all, &message.request));
    if (forget_delivered()) return;
    const std::lock_guard lock(queue_mutex_);
    has_posted_ = true;
    changed_.notify_all();
  }

  void enqueue(std::function<void()> transfers) {
    const std::lock_guard lock(queue_mutex_);
    queue_.push_back(std::move(transfers));
    changed_.notify_all();
  }

  void finish_background() {
    std::unique_lock lock(queue_mutex_);
    changed_.wait(lock, [&] { return queue_.empty(); });
    require(failure_.empty(), failure_);
  }

  /// Each replica sends every other an alarm: its message, or an empty one if it was only stopped by another's. What
  /// was under way stays unfinished on the old communicators, and new ones take their place.
  Failure regroup(const std::string& message) {
    {
      std::unique_lock lock(queue_mutex_);
      changed_.wait(lock, [&] { return queue_.empty(); });
      failure_.clear();
    }
    Failure first;
    call("their recovery from an error", [&] {
      const std::string own = std::exchange(alarmed_, false) ? "" : message;
      std::vector<MPI_Request> sends(place.replicas);
      for (int rank = 0; rank < place.replicas; ++rank) {
        check(MPI_Isend(own.data(), static_cast<int>(own.size()), MPI_BYTE, rank, 0, alarms_, &sends[rank]));
      }
      for (int rank = 0; rank < place.replicas; ++rank) {
        const std::string theirs = await_alarm(rank);
        if (first.message.empty()) first = {rank, theirs};
      }
      check(MPI_Waitall(place.replicas, sends.data(), MPI_STATUSES_IGNORE));
      abandoned_posts_.splice(abandoned_posts_.end(), posted_);
      groups_.clear();
      check(MPI_Comm_dup(alarms_, &all));
    });
    return first;
  }

  Place place;
  MPI_Comm all = MPI_COMM_NULL;

 private:
  struct Posted {
    std::vector<std::byte> data;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  World() {
    const Watchdog::Wait wait(watchdog_, -1, "the start of MPI");
    int started = 0;
    MPI_Initialized(&started);
    int level = 0;
    check(started != 0 ? MPI_Query_thread(&level) : MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level));
    require(level >= MPI_THREAD_SERIALIZED, "MPI was started without support for threads");
    check(MPI_Comm_dup(MPI_COMM_WORLD, &all));
    check(MPI_Comm_set_errhandler(all, MPI_ERRORS_RETURN));
    check(MPI_Comm_dup(all, &alarms_));
    check(MPI_Comm_rank(all, &place.rank));
    check(MPI_Comm_size(all, &place.replicas));
    place.neighbours = count_neighbours();

    std::thread background([this] { work(); });
    background_ = background.get_id();
    background.detach();
    // A program that started MPI also ends it.
    if (started == 0) ::on_exit([](int status, void* world) { static_cast<World*>(world)->leave(status); }, this);
  }

  int count_neighbours() const {
    MPI_Comm host = MPI_COMM_NULL;
    int size = 0;
    check(MPI_Comm_split_type(all, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host));
    check(MPI_Comm_size(host, &size));
    cpu_set_t mine;
    if (::sched_getaffinity(0, sizeof mine, &mine) != 0) std::memset(&mine, 0xFF, sizeof mine);
    std::vector<cpu_set_t> cores(size);
    check(MPI_Allgather(&mine, sizeof mine, MPI_BYTE, cores.data(), sizeof mine, MPI_BYTE, host));
    check(MPI_Comm_free(&host));
    int count = 0;
    for (cpu_set_t& other : cores) {
      CPU_AND(&other, &other, &mine);
      if (CPU_COUNT(&other) > 0) ++count;
    }
    return count;
  }

  void heed_alarms() {
    int raised = 0;
    check(MPI_Iprobe(MPI_ANY_SOURCE, 0, alarms_, &raised, MPI_STATUS_IGNORE));
    alarmed_ = alarmed_ || raised != 0;
    require(raised == 0, "another replica has failed");
  }

  /// The next message that has come from a rank, or from any.
  static std::optional<std::string> take_arrived(int rank, MPI_Comm members) {
    int arrived = 0;
    int bytes = 0;
    MPI_Status found;
    check(MPI_Iprobe(rank, MPI_ANY_TAG, members, &arrived, &found));
    if (arrived == 0) return std::nullopt;
    check(MPI_Get_count(&found, MPI_BYTE, &bytes));
    std::string message(bytes, 0);
    check(MPI_Recv(message.data(), bytes, MPI_BYTE, found.MPI_SOURCE, found.MPI_TAG, members, MPI_STATUS_IGNORE));
    return message;
  }

  /// Meanwhile it discards other messages, whose senders would wait for it and never see an alarm.
  std::string await_alarm(int rank) const {
    while (true) {
      if (std::optional<std::string> alarm = take_arrived(rank, alarms_)) return *alarm;
      if (!take_arrived(MPI_ANY_SOURCE, all)) std::this_thread::sleep_for(progress_interval);
    }
  }

  MPI_Comm communicator(Group group) {
    if (group.size == place.replicas) return all;
    const auto [entry, is_new] = groups_.try_emplace({group.stride, group.size}, MPI_COMM_NULL);
    if (!is_new) return entry->second;
    const int first = place.rank - group.index() * group.stride;
    int range[1][3] = {{first, first + (group.size - 1) * group.stride, group.stride}};
    MPI_Group everyone = MPI_GROUP_NULL;
    MPI_Group members = MPI_GROUP_NULL;
    check(MPI_Comm_group(all, &everyone));
    check(MPI_Group_range_incl(everyone, 1, range, &members));
    // MPI makes the communicator with messages on `all`, whose tag must not be a channel's.
    constexpr int setup_tag = 100;
    check(MPI_Comm_create_group(all, members, setup_tag, &entry->second));
    check(MPI_Comm_set_errhandler(entry->second, MPI_ERRORS_RETURN));
    MPI_Group_free(&members);
    MPI_Group_free(&everyone);
    return entry->second;
  }

  /// Unmatched calls would hang, or mix unrelated data. The largest hash and the largest negated one show them.
  /// This is also where the members wait for each other.
  void agree(const Transfer& transfer, int variant, MPI_Comm members) {
    const auto hash_of = std::hash<std::string_view>();
    const int64_t fields[] = {static_cast<int64_t>(hash_of(transfer.purpose)), static_cast<int64_t>(transfer.dtype),
                              transfer.count, variant};
    const auto hash = static_cast<int64_t>(hash_of({reinterpret_cast<const char*>(fields), sizeof fields}));
    auto& pending = agreements_.emplace_back(std::array{hash, ~hash});
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Iallreduce(MPI_IN_PLACE, pending.data(), 2, MPI_INT64_T, MPI_MAX, members, &request));
    poll([&](int* done) { return MPI_Test(&request, done, MPI_STATUS_IGNORE); });
    const auto extremes = pending;
    agreements_.pop_back();
    if (extremes[0] == ~extremes[1]) return;

    struct Account {
      int64_t hash;
      char words[160];
    };
    Account mine{hash};
    const std::string elements = transfer.count > 0 ? text(" of ", transfer.dtype, "[", transfer.count, "]") : "";
    text("replica ", place.rank, " is at ", transfer.purpose, elements).copy(mine.words, sizeof mine.words - 1);
    std::vector<Account> accounts(transfer.group.size);
    check(MPI_Allgather(&mine, sizeof mine, MPI_BYTE, accounts.data(), sizeof mine, MPI_BYTE, members));
    size_t other = 1;
    while (accounts[other].hash == accounts[0].hash) ++other;
    fail("the replicas are out of step, or differ in an operator or a root: ", std::string(accounts[0].words), ", but ",
         std::string(accounts[other].words));
  }

  /// Whether every posted message has gone.
  bool forget_delivered() {
    posted_.remove_if([](Posted& message) {
      int delivered = 0;
      check(MPI_Test(&message.request, &delivered, MPI_STATUS_IGNORE));
      return delivered != 0;
    });
    return posted_.empty();
  }

  void push_posted() {
    std::this_thread::sleep_for(progress_interval);
    const std::unique_lock mpi_lock(mpi_mutex_, std::try_to_lock);
    if (!mpi_lock || !forget_delivered()) return;
    const std::lock_guard lock(queue_mutex_);
    has_posted_ = false;
  }

  [[noreturn]] void work() {
    std::unique_lock lock(queue_mutex_);
    while (true) {
      changed_.wait(lock, [&] { return !queue_.empty() || (has_posted_ && failure_.empty()); });
      const std::function<void()>* next = queue_.empty() ? nullptr : &queue_.front();
      std::string failure = failure_;
      lock.unlock();
      try {
        if (failure.empty()) next != nullptr ? (*next)() : push_posted();
      } catch (const std::exception& error) {
        failure = error.what();
      }
      lock.lock();
      failure_ = failure;
      if (next != nullptr) queue_.pop_front();
      changed_.notify_all();
    }
  }

  /// The wait at the end has no limit: another replica may have long work of its own left.
  void leave(int status) noexcept {
    if (::getpid() != process_) return;
    try {
      if (status == 0) {
        finish_background();
        const std::lock_guard lock(mpi_mutex_);
        agree({"its end", {1, place.replicas}, DType::undefined, 0}, 0, all);
        // A send that no one has received must be given up, and MPI may read its buffer until the end.
        std::list<Posted> undelivered = std::exchange(posted_, {});
        for (Posted& message : undelivered) MPI_Request_free(&message.request);
        MPI_Finalize();
        return;
      }
    } catch (const std::exception& error) {
      std::fprintf(stderr, "tenon: error: %s\n", error.what());
      status = 1;
    }
    std::fflush(nullptr);
    MPI_Abort(MPI_COMM_WORLD, status);
  }

  Watchdog& watchdog_ = *new Watchdog;
  pid_t process_ = ::getpid();  ///< a forked child is no replica
  std::thread::id background_;

  std::mutex mpi_mutex_;  ///< also guards this group
  MPI_Comm alarms_ = MPI_COMM_NULL;
  bool alarmed_ = false;  ///< another replica's alarm has failed a wait
  std::map<std::pair<int, int>, MPI_Comm> groups_;
  std::list<Posted> posted_;
  // MPI may still use the memory of what an alarm has cut short.
  std::list<Posted> abandoned_posts_;
  std::list<std::array<int64_t, 2>> agreements_;

  std::mutex queue_mutex_;  ///< guards the rest
  std::condition_variable changed_;
  std::list<std::function<void()>> queue_;  ///< the first stays until it has run
  bool has_posted_ = false;
  std::string failure_;
};

/// Calls f(world, offset, count) on each piece of a message.
template <class F>
void exchange(int rank, const char* purpose, size_t bytes, F f) {
  require(rank >= 0 && rank < place().replicas && rank != place().rank, "replica ", place().rank, " of ",
          place().replicas, " has no peer with the rank ", rank);
  World& world = World::get();
  world.call(purpose, [&] {
    for_each_piece(static_cast<int64_t>(bytes), [&](int64_t first, int count) { f(world, first, count); });
  });
}

}  // namespace

const Place& place() {
  static const Place found = has_other_replicas() ? World::get().place : Place();
  return found;
}

int local_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"}) {
    const char* given = std::getenv(name);
    int rank = 0;
    if (given != nullptr && std::from_chars(given, given + std::strlen(given), rank).ec == std::errc()) return rank;
  }
  return 0;
}

void all_reduce(const Transfer& transfer, Reduction reduction, void* data) {
  if (transfer.group.size == 1) return;
  World::get().collective(transfer, static_cast<int>(reduction), [&](MPI_Comm members) {
    for_each_piece(transfer.count, [&](int64_t first, int count) {
      std::byte* piece = static_cast<std::byte*>(data) + first * size_of(transfer.dtype);
      check(MPI_Allreduce(MPI_IN_PLACE, piece, count, arithmetic_type(transfer.dtype), operation(reduction), members));
    });
  });
}

void reduce_scatter(const Transfer& transfer, Reduction reduction, void* data) {
  if (transfer.group.size == 1) return;
  World::get().collective(transfer, static_cast<int>(reduction), [&](MPI_Comm members) {
    // Open MPI's Reduce_scatter_block sends everything through one rank, and this form does not.
    const std::vector<int> counts(transfer.group.size, whole_count(transfer));
    check(MPI_Reduce_scatter(MPI_IN_PLACE, data, counts.data(), arithmetic_type(transfer.dtype), operation(reduction),
                             members));
  });
}

void all_gather(const Transfer& transfer, void* data) {
  if (transfer.group.size == 1) return;
  World::get().collective(transfer, 0, [&](MPI_Comm members) {
    check(MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, data, whole_count(transfer), moved_type(transfer.dtype), members));
  });
}

void broadcast_from(const Transfer& transfer, int root, void* data) {
  if (transfer.group.size == 1) return;
  World::get().collective(transfer, root, [&](MPI_Comm members) {
    for_each_piece(transfer.count * size_of(transfer.dtype), [&](int64_t first, int count) {
      check(MPI_Bcast(static_cast<std::byte*>(data) + first, count, MPI_BYTE, root, members));
    });
  });
}

void send_to(int rank, Channel channel, const void* data, size_t bytes) {
  exchange(rank, "sending a message", bytes, [&](World& world, int64_t first, int count) {
    const std::byte* piece = static_cast<const std::byte*>(data) + first;
    check(MPI_Send(piece, count, MPI_BYTE, rank, static_cast<int>(channel), world.all));
  });
}

void post_to(int rank, Channel channel, const void* data, size_t bytes) {
  exchange(rank, "sending a message", bytes, [&](World& world, int64_t first, int count) {
    world.post(rank, static_cast<int>(channel), static_cast<const std::byte*>(data) + first, count);
  });
}

void receive_from(int rank, Channel channel, void* data, size_t bytes) {
  exchange(rank, "receiving a message", bytes, [&](World& world, int64_t first, int count) {
    const int tag = static_cast<int>(channel);
    MPI_Status found;
    int sent = 0;
    world.poll([&](int* arrived) { return MPI_Iprobe(rank, tag, world.all, arrived, &found); });
    check(MPI_Get_count(&found, MPI_BYTE, &sent));
    require(sent == count, "replica ", rank, " sent ", sent, " bytes, but ", count, " are expected");
    check(MPI_Recv(static_cast<std::byte*>(data) + first, count, MPI_BYTE, rank, tag, world.all, MPI_STATUS_IGNORE));
  });
}

Failure regroup(const std::string& message) { return World::get().regroup(message); }

void in_background(std::function<void()> transfers) {
  place().replicas == 1 ? transfers() : World::get().enqueue(std::move(transfers));
}

void finish_background() {
  if (place().replicas > 1) World::get().finish_background();
}

}  // namespace tenon
