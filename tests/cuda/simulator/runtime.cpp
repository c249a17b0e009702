// Runs a grid of CUDA threads on one CPU thread, and checks each access to memory.
//
// The threads of a block are fibers, which take turns from one barrier to the next. The kernels are
// compiled with -fsanitize=thread, but are linked to the hooks below in place of that sanitizer. So
// a race is found whether or not this order of turns would show it.
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <ucontext.h>
#include <vector>

extern "C" char __start_sim_shared[], __stop_sim_shared[];

struct Position {
    unsigned x, y;
};

namespace {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 15, SEVERAL = -1, HAS_ENDED = -1;
enum Kind { READ, WRITE, ATOMIC };

// An *interval* is a block's time from one barrier to the next. They are numbered without end.
struct Access {
    long interval : 48, thread : 16;
};

// The latest access of each kind to an element.
struct History {
    Access of[3];
};

struct Memory {
    char* start;
    size_t size;
    std::vector<char> is_set = std::vector<char>(size);
    // By the size of the elements: 1, 2, 4 or 8 bytes.
    std::unique_ptr<History, decltype(&free)> histories[4] = {
        {nullptr, free}, {nullptr, free}, {nullptr, free}, {nullptr, free}};

    bool holds(const char* at, size_t n) const { return at >= start && at + n <= start + size; }
};

struct Fiber {
    jmp_buf start, barrier;
    int line;
};

alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
Fiber fibers[MOST_THREADS];
jmp_buf scheduler, launcher;
std::map<const char*, Memory> allocations;
Memory shared = {__start_sim_shared, size_t(__stop_sim_shared - __start_sim_shared)};
const char* (*kernel)(const long*);
const long* words;
Position block, grid;
int thread, n_fibers;
long now = 1, block_began, launch_began, n_launches;
char fault[200];

[[noreturn]] void fail(const char* what) {
    snprintf(fault, sizeof fault, "%s, in thread %d of block (%u, %u)", what, thread, block.x, block.y);
    _longjmp(launcher, 1);
}

Memory* find(const char* at, size_t n) {
    auto next = allocations.upper_bound(at);
    return next != allocations.begin() && (--next)->second.holds(at, n) ? &next->second : nullptr;
}

void check(const void* address, size_t size, Kind kind) {
    auto at = (const char*)address;
    if (size_t(at - stacks[thread]) < STACK_BYTES) return;
    if (size_t(at) % (size > 16 ? 8 : size)) fail("a misaligned access");
    if (size > 8) {
        for (size_t i = 0; i < size; i += 8) check(at + i, 8, kind);
        return;
    }
    Memory* memory = shared.holds(at, size) ? &shared : find(at, size);
    if (!memory) fail("an access out of bounds");
    size_t offset = at - memory->start;
    if (kind == WRITE) memset(&memory->is_set[offset], 1, size);
    if (!memory->is_set[offset]) fail("a read of memory that was never written");
    auto& histories = memory->histories[__builtin_ctz(size)];
    if (!histories) histories.reset((History*)calloc(memory->size / size, sizeof(History)));
    Access* earlier = histories.get()[offset >> __builtin_ctz(size)].of;
    auto is_from_other_block = [&](Access access) {
        return memory != &shared && access.interval >= launch_began && access.interval < block_began;
    };
    auto is_from_other_thread = [](Access access) {
        return access.interval == now && access.thread != thread;
    };
    for (int other : {READ, WRITE, ATOMIC})
        if (other != kind || kind == WRITE)
            if (is_from_other_block(earlier[other]) || is_from_other_thread(earlier[other])) fail("a race");
    if (!is_from_other_block(earlier[kind]))
        earlier[kind] = {now, is_from_other_thread(earlier[kind]) ? SEVERAL : thread};
}

void run_fiber() {
    if (_setjmp(fibers[thread].start)) {
        kernel(words);
        fibers[thread].line = HAS_ENDED;
    }
    _longjmp(scheduler, 1);
}

void take_turn(jmp_buf from) {
    if (!_setjmp(scheduler)) _longjmp(from, 1);
}

void add_fiber() {
    ucontext_t context;
    getcontext(&context);
    thread = n_fibers++;
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, run_fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

void run_block(int n_threads, bool is_reversed) {
    memset(shared.is_set.data(), 0, shared.size);
    block_began = ++now;
    for (bool is_first = true; is_first || fibers[0].line != HAS_ENDED; is_first = false, now++) {
        for (int i = 0; i < n_threads; i++) {
            thread = is_reversed ? n_threads - 1 - i : i;
            take_turn(is_first ? fibers[thread].start : fibers[thread].barrier);
        }
        for (thread = 0; thread < n_threads; thread++)
            if (fibers[thread].line != fibers[0].line) fail("a barrier that not all threads reach");
    }
}

}  // namespace

// Functions that can fail return a message, or else null.
extern "C" {

Position sim_thread() { return {unsigned(thread), 0}; }
Position sim_block() { return block; }
Position sim_grid() { return grid; }
void sim_atomic(void* address, int size) { check(address, size, ATOMIC); }

void sim_barrier(int line) {
    fibers[thread].line = line;
    if (!_setjmp(fibers[thread].barrier)) _longjmp(scheduler, 1);
}

// Every other launch takes its blocks and threads backwards.
const char* sim_launch(const char* (*entry)(const long*), const long* arguments, long x, long y, long n_threads) {
    while (n_fibers < n_threads) add_fiber();
    kernel = entry, words = arguments, grid = {unsigned(x), unsigned(y)}, launch_began = ++now;
    bool is_reversed = n_launches++ % 2;
    if (_setjmp(launcher)) return fault;
    for (long i = 0; i < x * y; i++) {
        long index = is_reversed ? x * y - 1 - i : i;
        block = {unsigned(index % x), unsigned(index / x)};
        run_block(n_threads, is_reversed);
    }
    return nullptr;
}

char* sim_malloc(size_t size) {
    auto start = (char*)aligned_alloc(256, (size / 256 + 2) * 256);
    allocations.emplace(start, Memory{start, size});
    return start;
}

void sim_free(char* start) {
    allocations.erase(start);
    free(start);
}

const char* sim_copy(char* target, const char* source, size_t size, long to_device, long from_device) {
    Memory *to = find(target, size), *from = find(source, size);
    if (!to != !to_device || !from != !from_device) return "a copy out of bounds, or in the wrong direction";
    const char* is_set = from ? &from->is_set[source - from->start] : nullptr;
    if (!to && memchr(is_set, 0, size)) return "a copy of memory that was never written";
    if (to && from) memcpy(&to->is_set[target - to->start], is_set, size);
    if (!from) memset(&to->is_set[target - to->start], 1, size);
    memcpy(target, source, size);
    return nullptr;
}

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_read_range(void* address, size_t size) { check(address, size, READ); }
void __tsan_write_range(void* address, size_t size) { check(address, size, WRITE); }
#define HOOKS(size)                                                       \
    void __tsan_read##size(void* address) { check(address, size, READ); } \
    void __tsan_write##size(void* address) { check(address, size, WRITE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
}
