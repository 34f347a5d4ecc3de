// The thread pool. Each thread works through its own range of tasks from the front, then takes from the back of the
// others'. A job ends when its tasks are done, not when every thread has looked, so a sleeping thread delays nobody.
#include <algorithm>
#include <thread>

#include "runtime.h"
#include "wait.h"

namespace {

constexpr int MAX_THREADS = 256;

struct alignas(64) Range {
    std::atomic<uint64_t> bounds;  // the first task in the low half, the end in the high half

    // A task, or -1. Success also proves that the job is still open, so its description is safe to read.
    int claim(bool from_front) {
        for (uint64_t seen = bounds.load(std::memory_order_relaxed);;) {
            const uint32_t first = seen, end = seen >> 32;
            if (first >= end) return -1;
            if (bounds.compare_exchange_weak(seen, from_front ? seen + 1 : seen - (1ull << 32)))
                return from_front ? first : end - 1;
        }
    }
};

Range ranges[MAX_THREADS];
Signal job_posted, job_done;
struct alignas(64) {
    void (*task)(const void *, int);
    const void *context;
} job;
alignas(64) std::atomic<int> num_unfinished;
alignas(64) std::atomic<int> num_active{1};
int num_started = 1;
alignas(64) std::atomic<long> num_ticks;

thread_local bool is_in_task;  // A job that a task posts is run by that thread alone.

void tick() { num_ticks.store(num_ticks.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed); }

void work(int thread) {
    const int count = num_active;
    int num_done = 0;
    is_in_task = true;
    for (int i = 0; i < count && thread < count; i++)
        for (int index; (index = ranges[(thread + i) % count].claim(i == 0)) >= 0; num_done++) {
            job.task(job.context, index);
            if (thread == 0) tick();
        }
    is_in_task = false;
    if (num_done && (num_unfinished -= num_done) == 0 && job_done.num_sleepers) job_done.raise();
}

void serve(int thread) {
    for (;;) {
        const uint32_t seen = job_posted.count;
        work(thread);
        while (!job_posted.wait(seen)) {}
    }
}

}  // namespace

int num_threads() { return is_in_task ? 1 : num_active.load(); }

long progress() { return num_ticks; }

void set_num_threads(int count) {
    num_active = std::clamp(count, 1, MAX_THREADS);
    for (; num_started < num_active; num_started++) std::thread(serve, num_started).detach();
}

void run_tasks(int num_tasks, void (*task)(const void *, int), const void *context) {
    const uint64_t count = std::min(num_threads(), num_tasks);
    if (count <= 1) {
        for (int index = 0; index < num_tasks; index++) {
            task(context, index);
            if (!is_in_task) tick();
        }
        return;
    }
    job = {task, context};
    num_unfinished.store(num_tasks, std::memory_order_relaxed);
    for (uint64_t i = 0; i < count; i++)
        ranges[i].bounds.store(num_tasks * i / count | (num_tasks * (i + 1) / count) << 32, std::memory_order_release);
    job_posted.raise();
    work(0);
    const auto is_done = [] { return num_unfinished == 0; };
    while (!poll_briefly(is_done)) job_done.sleep(job_done.count, is_done);
}

int run_calls(const Call *calls, int num_calls, int rows) {
    for (int i = 0; i < num_calls; i++)
        if (const int status = calls[i].op(calls[i].args, rows)) return status;
    return STATUS_OK;
}
