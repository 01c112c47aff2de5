/* Preloaded into a process, it shifts some of its clocks. LOCK_TEST_CLOCK names a file with two
 * 64-bit numbers of milliseconds, which may change at any time: one for the wall clock, and one for
 * CLOCK_BOOTTIME, which is how a suspend of the host shows. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static const int64_t no_offsets[2];
static const volatile int64_t *offsets = no_offsets;
static int (*real_clock_gettime)(clockid_t, struct timespec *);
static int (*real_timedwait)(pthread_cond_t *, pthread_mutex_t *, const struct timespec *);

__attribute__((constructor)) static void start(void) {
  real_clock_gettime = dlsym(RTLD_NEXT, "clock_gettime");
  real_timedwait = dlsym(RTLD_NEXT, "pthread_cond_timedwait");
  const char *path = getenv("LOCK_TEST_CLOCK");
  int file = path ? open(path, O_RDONLY) : -1;
  if (file < 0) abort();
  offsets = mmap(NULL, sizeof no_offsets, PROT_READ, MAP_SHARED, file, 0);
  close(file);
}

static void shift(struct timespec *time, int64_t millis) {
  int64_t nanos = time->tv_sec * 1000000000 + time->tv_nsec + millis * 1000000;
  time->tv_sec = nanos / 1000000000;
  time->tv_nsec = nanos % 1000000000;
}

/* An allocator may ask before `start` has run. */
int clock_gettime(clockid_t clock, struct timespec *time) {
  int failed = real_clock_gettime ? real_clock_gettime(clock, time) : syscall(SYS_clock_gettime, clock, time);
  if (!failed && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE)) shift(time, offsets[0]);
  if (!failed && clock == CLOCK_BOOTTIME) shift(time, offsets[1]);
  return failed;
}

int gettimeofday(struct timeval *restrict out, void *restrict zone) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  out->tv_sec = now.tv_sec;
  out->tv_usec = now.tv_nsec / 1000;
  if (zone) *(struct timezone *)zone = (struct timezone){0};
  return 0;
}

time_t time(time_t *out) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  if (out) *out = now.tv_sec;
  return now.tv_sec;
}

/* The kernel judges a deadline by the true clock. One on the monotonic clock is a small number. */
int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *deadline) {
  struct timespec real = *deadline;
  if (real.tv_sec > 1000000000 && real.tv_sec < 4000000000) shift(&real, -offsets[0]);
  return real_timedwait(condition, mutex, &real);
}
