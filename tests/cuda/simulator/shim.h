// What CUDA C needs to compile as C++. runtime.cpp implements it.
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

struct Position {
    unsigned x, y;
};

extern "C" {
__attribute__((const)) Position sim_thread(), sim_block(), sim_grid();
void sim_barrier(int line);
void sim_atomic(void* address, int size);
}

#define threadIdx sim_thread()
#define blockIdx sim_block()
#define gridDim sim_grid()
#define __syncthreads() sim_barrier(__LINE__)
#define __shared__ static __attribute__((section("sim_shared")))
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __popc __builtin_popcount
#define __double_as_longlong(x) __builtin_bit_cast(long long, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)
#define UNCHECKED __attribute__((no_sanitize("thread"), noinline))

template <class T> UNCHECKED T atomicAdd(T* address, T value) {
    sim_atomic(address, sizeof(T));
    return (*address += value) - value;
}

template <class T> UNCHECKED void atomicMax(T* address, T value) {
    sim_atomic(address, sizeof(T));
    if (value > *address) *address = value;
}

template <class... Types, std::size_t... I>
UNCHECKED void call(void (*kernel)(Types...), const long* words, std::index_sequence<I...>) {
    kernel(__builtin_bit_cast(Types, words[I])...);
}

// A kernel's parameters, by NumPy's letters: u for a pointer, f for a float, i for an integer.
template <class... Types>
constexpr char KINDS[] = {(std::is_pointer_v<Types> ? 'u' : std::is_floating_point_v<Types> ? 'f' : 'i')..., 0};

// Calls a kernel if there are `words`, and returns the kinds of its parameters.
template <class... Types> const char* enter(void (*kernel)(Types...), const long* words) {
    if (words) call(kernel, words, std::index_sequence_for<Types...>());
    return KINDS<Types...>;
}

#define EXPORT(kernel) \
    extern "C" const char* enter_##kernel(const long* words) { return enter(kernel, words); }
