// Waiting for a word of memory to change, between threads or between processes.
#pragma once
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

using Clock = std::chrono::steady_clock;

// Whether this thread shares its core with a busy one. A yield then costs a whole time slice, whereas a thread that
// sleeps gets its core back when it is woken. The longer that has been so, the less often a yield is tried again.
class Crowding {
    static constexpr Clock::duration SLICE = std::chrono::milliseconds(1), SOON = std::chrono::milliseconds(20);
    static constexpr Clock::duration SHORTEST = std::chrono::milliseconds(4), LONGEST = std::chrono::seconds(1);
    Clock::time_point until;
    Clock::duration period = SHORTEST;

public:
    bool holds(Clock::time_point now) const { return now < until; }

    // Returns the time after the yield.
    Clock::time_point yield(Clock::time_point before) {
        sched_yield();
        const auto after = Clock::now();
        if (after - before > SLICE) {
            period = before - until < SOON ? std::min(2 * period, LONGEST) : SHORTEST;
            until = after + period;
        }
        return after;
    }
};

inline thread_local Crowding crowding;

// Returns whether `is_ready` came true before it was time to sleep, which costs tens of microseconds a wake-up.
// A thread polls for 2 ms, and offers its core to others meanwhile. On a crowded core it polls only for as long as a
// running thread might take to finish a task, and keeps the core.
template <class Ready>
inline bool poll_briefly(const Ready &is_ready) {
    const auto spin = [&] {
        for (int turn = 0; turn < 64; turn++) {
            if (is_ready()) return true;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#endif
        }
        return false;
    };
    if (spin()) return true;
    const auto began = Clock::now();
    auto now = began;
    for (; !crowding.holds(now); now = crowding.yield(now)) {
        if (is_ready()) return true;
        if (now - began > std::chrono::milliseconds(2)) return false;
    }
    while (!spin())
        if (Clock::now() - now > std::chrono::microseconds(50)) return false;
    return true;
}

// A counter that waiters can sleep on. All zeros is a valid state, so it can lie in fresh shared memory.
struct alignas(64) Signal {
    static constexpr double SLEEP_SECONDS = 0.5;
    std::atomic<uint32_t> count, num_sleepers;

    void raise() {
        count++;
        if (num_sleepers) syscall(SYS_futex, &count, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }

    // Returns whether the count has changed from `seen`. It sleeps for SLEEP_SECONDS at most.
    bool wait(uint32_t seen) {
        const auto has_changed = [&] { return count != seen; };
        if (!poll_briefly(has_changed)) sleep(seen, has_changed);
        return has_changed();
    }

    // `is_ready` is asked once this thread counts as a sleeper, so whoever makes it true need raise only for sleepers.
    template <class Ready>
    void sleep(uint32_t seen, const Ready &is_ready) {
        const timespec limit = {0, (long)(SLEEP_SECONDS * 1e9)};
        num_sleepers++;
        if (!is_ready()) syscall(SYS_futex, &count, FUTEX_WAIT, seen, &limit, nullptr, 0);
        num_sleepers--;
    }
};
