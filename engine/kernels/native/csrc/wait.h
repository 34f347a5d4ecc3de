// Waiting for a word of memory to change, between threads or between processes.
#pragma once
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

// Poll for a moment, then offer the core to others for about 2 ms. Returns whether `is_ready` came true.
// Sleeping at once would cost tens of microseconds a wake-up; only spinning would starve ranks that share a core.
template <class Ready>
inline bool poll_briefly(const Ready &is_ready) {
    for (int spin = 0; spin < 64; spin++) {
        if (is_ready()) return true;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
    const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
    while (!is_ready()) {
        if (std::chrono::steady_clock::now() > until) return false;
        sched_yield();
    }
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
        if (poll_briefly([&] { return count != seen; })) return true;
        const timespec limit = {0, (long)(SLEEP_SECONDS * 1e9)};
        num_sleepers++;
        syscall(SYS_futex, &count, FUTEX_WAIT, seen, &limit, nullptr, 0);
        num_sleepers--;
        return count != seen;
    }
};
