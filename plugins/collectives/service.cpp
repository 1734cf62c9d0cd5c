// The communicator that the pack offers to the host, and the launch of replicas on this machine.
#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "plugins/collectives/world.hpp"
#include "tenon/communicator.h"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

/// The shell's conventions for an exit status.
constexpr int signal_status = 128;
constexpr int not_found_status = 127;
/// More is a slip of the finger, which would exhaust the machine's processes.
constexpr int most_replicas_per_core = 16;

/// The replicas are mpirun's children. Open MPI 4.1 does not always hand SIGUSR1 on to them, so they get it directly.
bool ask_to_stop(pid_t mpirun) {
  std::ifstream children(text("/proc/", mpirun, "/task/", mpirun, "/children"));
  bool asked = false;
  for (pid_t replica = 0; children >> replica;) asked = ::kill(replica, SIGUSR1) == 0 || asked;
  return asked;
}

/// Waits for mpirun, and gives its exit status, or that of a signal which came meanwhile. The `awaited` are blocked.
int supervise(pid_t mpirun, const sigset_t& awaited) {
  int caught = 0;
  int ending = 0;
  while (::waitpid(mpirun, &ending, WNOHANG) == 0) {
    const timespec patience = {1, 0};  // another thread may take the SIGCHLD
    const int number = ::sigtimedwait(&awaited, nullptr, &patience);
    if (number < 0 || number == SIGCHLD) continue;
    // Ctrl-C or Ctrl-\ a second time ends the replicas at once.
    const bool insists = number == caught && (number == SIGINT || number == SIGQUIT);
    if (insists || !ask_to_stop(mpirun)) ::kill(mpirun, SIGTERM);
    caught = number;
  }
  if (caught != 0) return signal_status + caught;
  const int status = WIFEXITED(ending) ? WEXITSTATUS(ending) : signal_status + WTERMSIG(ending);
  require(status != not_found_status, "replicas need Open MPI's mpirun, which is not on the PATH");
  const int number = status - signal_status;
  require(number <= 0, "a replica was ended by signal ", number,
          ", so all have stopped; --resume continues from the last checkpoint");
  return status;
}

/// The end of a child, and the requests to end. Under nohup, SIGHUP stays ignored.
sigset_t awaited_signals() {
  sigset_t awaited;
  ::sigemptyset(&awaited);
  for (const int number : {SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGPWR}) {
    ::sigaddset(&awaited, number);
  }
  struct sigaction on_hangup = {};
  ::sigaction(SIGHUP, nullptr, &on_hangup);
  if (on_hangup.sa_handler != SIG_IGN) ::sigaddset(&awaited, SIGHUP);
  return awaited;
}

/// Copies a pipe to stderr until its writers have gone. mpirun would end the run if stderr lost its reader.
void relay_to_stderr(int pipe) {
  char bytes[4096];
  for (ssize_t count = 0; (count = ::read(pipe, bytes, sizeof bytes)) != 0;) {
    if (count > 0) std::fwrite(bytes, 1, count, stderr);
  }
  ::close(pipe);
}

int usable_cores() {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

void check_launch(int replicas) {
  require(std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr, "replicas is ", replicas, ", but mpirun started 1");
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  require(tasks == nullptr || std::string_view(tasks) == "1",
          "srun started its tasks without MPI, so they cannot join each other; use srun --mpi=pmix");
  const int64_t cores = usable_cores();
  require(replicas <= cores * most_replicas_per_core, "replicas is ", replicas, ", which is too many for this host's ",
          cores, " cores; use mpirun to run on more hosts");
}

int run_mpirun(int replicas, const char* const* command) {
  const std::string count = to_text(replicas);
  // Left to itself, mpirun refuses root, binds each replica to one core, needs ssh, and probes for networks.
  std::vector<const char*> words = {"mpirun", "-n", count.c_str(), "--host", "localhost", "--oversubscribe"};
  words.insert(words.end(), {"--allow-run-as-root", "--bind-to", "none", "--stdin", "none"});
  words.insert(words.end(), {"--mca", "plm_rsh_agent", "false", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"});
  words.insert(words.end(), {"--mca", "orte_execute_quiet", "1"});  // Open MPI 5 ignores this, but refuses --quiet
  words.insert(words.end(), {"--mca", "mpi_yield_when_idle", replicas > usable_cores() ? "1" : "0"});
  for (; *command != nullptr; ++command) words.push_back(*command);
  words.push_back(nullptr);

  const sigset_t awaited = awaited_signals();
  sigset_t earlier;
  std::signal(SIGCHLD, SIG_DFL);  // if it is ignored, the exit status is lost
  ::pthread_sigmask(SIG_BLOCK, &awaited, &earlier);
  const auto unblock = [](const sigset_t* mask) { ::pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<const sigset_t, decltype(unblock)> restorer(&earlier, unblock);

  int messages[2];
  require(::pipe2(messages, O_CLOEXEC) == 0, "cannot start mpirun: ", std::string(std::strerror(errno)));
  const std::jthread relay(relay_to_stderr, messages[0]);
  const pid_t mpirun = ::fork();
  if (mpirun != 0) ::close(messages[1]);
  require(mpirun >= 0, "cannot start mpirun: ", std::string(std::strerror(errno)));
  if (mpirun > 0) return supervise(mpirun, awaited);
  unblock(&earlier);
  ::dup2(messages[1], STDERR_FILENO);
  ::setpgid(0, 0);                     // Ctrl-C reaches only the parent
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);  // and the parent's death leaves no replica behind
  ::execvp(words[0], const_cast<char* const*>(words.data()));
  ::_exit(not_found_status);
}

void launch(int32_t replicas, const char* const* command, int32_t* status) {
  check_launch(replicas);
  *status = run_mpirun(replicas, command);
}

void join_replicas(int32_t* rank, int32_t* replicas, int32_t* neighbours) {
  *rank = place().rank;
  *replicas = place().replicas;
  *neighbours = place().neighbours;
}

void sum(const char* purpose, double* numbers, int64_t count) {
  all_reduce({purpose, Group::all(), DType::float64, count}, Reduction::sum, numbers);
}

void gather_parts(const char* purpose, int32_t stride, int32_t members, void* parts, size_t part_bytes) {
  require(stride > 0 && members > 0 && place().replicas % (int64_t{stride} * members) == 0, place().replicas,
          " replicas have no groups of ", members, " that are ", stride, " apart");
  all_gather({purpose, {stride, members}, DType::uint8, static_cast<int64_t>(part_bytes)}, parts);
}

void send(int32_t to, const void* data, size_t bytes) { send_to(to, Channel::host, data, bytes); }
void post(int32_t to, const void* data, size_t bytes) { post_to(to, Channel::host, data, bytes); }
void receive(int32_t from, void* data, size_t bytes) { receive_from(from, Channel::host, data, bytes); }

void regroup_replicas(const char* message, int32_t* first_rank, const char** first_message) {
  thread_local Failure first;
  first = regroup(message);
  *first_rank = first.rank;
  *first_message = first.message.c_str();
}

/// Calls Function, and returns the message of what it throws.
template <auto Function, class... Arguments>
const char* offer(Arguments... arguments) noexcept {
  thread_local std::string message;
  try {
    Function(arguments...);
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

const TenonCommunicator communicator = {
    sizeof communicator, offer<join_replicas>, offer<launch>,           offer<sum>, offer<send>,
    offer<post>,         offer<receive>,       offer<regroup_replicas>, local_rank, offer<gather_parts>};

}  // namespace

TENON_OPS(pack) { pack.service(TENON_COMMUNICATOR, &communicator); }

}  // namespace tenon
