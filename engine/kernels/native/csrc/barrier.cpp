// The barrier between the ranks of one host.
#include "runtime.h"
#include "wait.h"

namespace {

struct State {
    Signal opened;
    alignas(64) std::atomic<int> num_arrived;
    alignas(64) std::atomic<bool> is_abandoned;
};
static_assert(sizeof(State) <= BARRIER_BYTES);

}  // namespace

int barrier(const void *args, int) {
    const Barrier &b = *(const Barrier *)args;
    State &state = *(State *)b.state;
    const uint32_t seen = state.opened.count;
    if (state.is_abandoned) return STATUS_ABANDONED;
    if (++state.num_arrived == b.size) {
        state.num_arrived = 0;
        state.opened.raise();
    }
    // Sleeps are counted instead of reading a clock, so that a suspended machine does not wake up to a timeout.
    for (double waited = 0; !state.opened.wait(seen);)
        if ((waited += Signal::SLEEP_SECONDS) >= b.timeout) return STATUS_TIMED_OUT;
    return state.is_abandoned ? STATUS_ABANDONED : STATUS_OK;
}

void abandon_barrier(const Barrier *b) {
    State &state = *(State *)b->state;
    state.is_abandoned = true;
    state.opened.raise();
}
