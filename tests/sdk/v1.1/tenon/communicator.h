/* The service through which the host starts replicas and talks among them outside a graph. A pack offers it with
 * TenonHost.add_service, together with ops for the roles that docs/distributed.md lists.
 *
 * Each function returns null, or an error message that lives until the thread's next call. None waits for ever
 * without saying so. */
#ifndef TENON_COMMUNICATOR_H
#define TENON_COMMUNICATOR_H

/* NOLINTBEGIN(modernize-*): this header is C99. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TENON_COMMUNICATOR "tenon.communicator"

typedef struct TenonCommunicator {
  uint32_t size;

  /* Joins the processes that a launcher started together with this one; without a launcher it is replica 0 of 1.
   * `neighbours` counts the replicas that may run on this one's cores, itself included. Once joined, a process that
   * exits with a status other than 0 ends all the others. */
  const char* (*join)(int32_t* rank, int32_t* replicas, int32_t* neighbours);

  /* Runs a command, which ends in a null pointer, as that many replicas on this host, and gives its exit status.
   * SIGINT, SIGTERM and other requests to end reach the replicas as SIGUSR1, and the status is then 128 plus the
   * signal's number. */
  const char* (*launch)(int32_t replicas, const char* const* command, int32_t* status);

  /* Replaces each number by its sum over all replicas, which must give the same `purpose` and `count`. */
  const char* (*sum)(const char* purpose, double* numbers, int64_t count);

  /* Messages between two replicas arrive in order. `send` may wait for the receiver, and `post` copies the data and
   * returns at once. The receiver asks for exactly as many bytes as were sent. */
  const char* (*send)(int32_t to, const void* data, size_t bytes);
  const char* (*post)(int32_t to, const void* data, size_t bytes);
  const char* (*receive)(int32_t from, void* data, size_t bytes);

  /* May be null or absent. A replica calls it after an error, with the message. That fails the calls and ops in which
   * the others wait, so that they call it too. Once all have, what was under way is dropped and they can talk again.
   * It gives the lowest rank that failed by itself, and its message, which lives as long as an error's. */
  const char* (*regroup)(const char* message, int32_t* first_rank, const char** first_message);

  /* May be null or absent. This process's number among those that its launcher started on this host; 0 without a
   * launcher. It joins no one. */
  int32_t (*local_rank)(void);

  /* May be null or absent. For a device's pack that moves tensors among replicas itself. The group is `members` ranks
   * that are `stride` apart. `parts` has `part_bytes` for each, with this replica's in place, and gets the others'.
   * It returns once all members have called it, with the same `purpose` and `part_bytes`. */
  const char* (*gather)(const char* purpose, int32_t stride, int32_t members, void* parts, size_t part_bytes);
} TenonCommunicator;

/* A device's pack may offer this service, with the device's name after the prefix. A session that gives the device no
 * index then opens the number local_rank() % count() instead of 0. */
#define TENON_DEVICE_COUNTER "tenon.device_counter."

typedef struct TenonDeviceCounter {
  uint32_t size;
  int32_t (*count)(void); /* 0 if none can be opened */
} TenonDeviceCounter;

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
