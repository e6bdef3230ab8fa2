// Tests the thread pool. Tasks use non-atomic memory, so TSan detects any missing synchronization.
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

void test_each_task_runs_once(ThreadPool& pool, int64_t count) {
  Ints runs(count);
  pool.for_each(count, [&](int64_t i, Scratch& scratch) {
    int64_t* own = scratch.get<int64_t>(1 + i);
    own[0] = own[i] = i;
    if (i % 16 == 1) std::this_thread::yield();
    runs[i] += own[0] == i;
  });
  pool.for_each_row(count, 1000, [&](int64_t i) { runs[count - 1 - i] *= 2; });
  CHECK(runs == Ints(count, 2));
}

// No task ends until all have begun, so the test hangs if a thread misses its wake-up.
void test_all_threads_take_part(ThreadPool& pool, std::chrono::milliseconds workers_delay) {
  std::atomic<int> arrived = 0;
  Ints done(pool.size());
  const std::thread::id caller = std::this_thread::get_id();
  pool.for_each(pool.size(), [&](int64_t i, Scratch& scratch) {
    arrived.fetch_add(1, std::memory_order_relaxed);
    while (arrived.load(std::memory_order_relaxed) < pool.size())
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    if (std::this_thread::get_id() != caller) std::this_thread::sleep_for(workers_delay);
    done[i] = *scratch.get<int32_t>(1) = 1;
  });
  CHECK(done == Ints(pool.size(), 1));
}

void test_scratch_outlives_a_failed_allocation() {
  CASE("out of memory");
  Scratch scratch;
  scratch.get<char>(1);
  try {
    scratch.get<char>(int64_t(1) << 50);
    CHECK(false);
  } catch (const std::bad_alloc&) {
    CHECK(scratch.get<char>(1 << 24)[(1 << 24) - 1] == char(0xff));
  }
}

// A forked child has none of the pool's threads, and its new threads reuse their ids.
void test_a_fork_uses_and_drops_the_pool() {
  CASE("fork");
  auto inherited = std::make_unique<ThreadPool>(3);
  test_all_threads_take_part(*inherited, {});
  const pid_t child = fork();
  if (!child) {
    alarm(200);
    test_each_task_runs_once(*inherited, 100);
    ThreadPool own(3);
    inherited.reset();
    test_all_threads_take_part(own, {});
    _exit(0);
  }
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main() {
  using namespace std::chrono_literals;
  test_scratch_outlives_a_failed_allocation();
#ifdef __SANITIZE_ADDRESS__  // the thread sanitizer and qemu cannot start threads in such a fork
  test_a_fork_uses_and_drops_the_pool();
#endif
  for (int threads : {1, 2, 3, 8}) {
    CASE("%d threads", threads);
    ThreadPool pool(threads);
    for (int round = 0; round < 10; round++) {
      for (int64_t count : {0, 1, 2, 3, 7, 8, 9, 100}) test_each_task_runs_once(pool, count);
      test_all_threads_take_part(pool, 0ms);
      std::this_thread::sleep_for(5ms);       // the workers fall asleep
      test_all_threads_take_part(pool, 5ms);  // the caller falls asleep too
      ThreadPool unused(threads), used_once(threads);
      test_each_task_runs_once(used_once, 2);
    }
  }
}
