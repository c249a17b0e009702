// The search of cpu/cuts.py, with a block for each pair and feature, and a thread for each bin.

static_assert(THREADS == N_BINS, "each thread takes a bin");

// Sums of gradients, hessians and rows: exact ones of a bin, or running ones as floats.
template <class T> struct Triple {
    T gradient, hessian, rows;
};
typedef Triple<i64> Cell;
typedef Triple<double> Sums;

template <class T> HELPER Triple<T> operator-(Triple<T> a, Triple<T> b) {
    return {a.gradient - b.gradient, a.hessian - b.hessian, a.rows - b.rows};
}

// The least step, the greatest, and the feature's direction.
struct Bounds {
    double low, high, direction;
};

struct Step {
    double size, score;
};

// `histograms` points at the bin in slot 0, and `slots` has the slot of each channel.
HELPER Cell read_cell(const i64* histograms, i64 stride, const i64* slots) {
    i64 first = histograms[slots[0] * stride];
    i64 rows = slots[2] < 0 ? 0 : histograms[slots[2] * stride];
    if (slots[1] < 0) return {first >> 32, first & LOW_HALF, rows};
    return {first, histograms[slots[1] * stride], rows};
}

HELPER void write_cell(i64* histograms, i64 stride, const i64* slots, Cell cell) {
    if (slots[0] < 0) return;
    histograms[slots[0] * stride] =
        slots[1] < 0 ? cell.gradient * TWO_TO_32 + cell.hessian : cell.gradient;
    if (slots[1] >= 0) histograms[slots[1] * stride] = cell.hessian;
    if (slots[2] >= 0) histograms[slots[2] * stride] = cell.rows;
}

HELPER double shrink(double gradient, double l1) {
    double size = fabs(gradient) - l1;
    return size > 0.0 ? size : 0.0;
}

HELPER Step find_step(Sums sums, const double* params, Bounds bounds) {
    double gradient = sums.gradient, weight = sums.hessian + params[L2];
    double pull = shrink(gradient, params[L1]) * (gradient > 0.0 ? -1.0 : 1.0);
    double step = least(greatest(pull / weight, bounds.low), bounds.high);
    return {step, -2.0 * (gradient * step + params[L1] * fabs(step)) - weight * step * step};
}

HELPER bool is_bounded(Bounds bounds) {
    return bounds.direction != 0.0 || bounds.low > -infinity() || bounds.high < infinity();
}

// The bits of a cut's score, or under bounds of its gain. They are 0 if it is not allowed.
HELPER i64 score_cut(
    Sums left, Sums right, const double* params, Bounds bounds, double node_score
) {
    if (least(left.hessian, right.hessian) < params[MIN_HESSIAN]) return 0;
    if (params[MIN_ROWS] > 1.0 && least(left.rows, right.rows) < params[MIN_ROWS]) return 0;
    if (is_bounded(bounds)) {
        Step a = find_step(left, params, bounds), b = find_step(right, params, bounds);
        bool is_monotone = (b.size - a.size) * bounds.direction >= 0.0;
        return is_monotone ? to_bits(a.score + b.score - node_score) : 0;
    }
    double a = shrink(left.gradient, params[L1]), b = shrink(right.gradient, params[L1]);
    double left_weight = left.hessian + params[L2], right_weight = right.hessian + params[L2];
    return to_bits((a * a * right_weight + b * b * left_weight) / (left_weight * right_weight));
}

// Sorts the categories with rows into `order` by leaf value, and returns their number. `sums` then
// runs in that order. Precise sums round as floats, so they are added one by one, as on a CPU.
HELPER int order_categories(int n_bins, i64 n_rows, Sums* sums, int* order) {
    __shared__ double keys[N_BINS];
    __shared__ bool is_present[N_BINS];
    int bin = threadIdx.x, rank = 0, n_present = 0;
    Sums own = bin ? sums[bin] - sums[bin - 1] : sums[0];
    double key = own.gradient / (own.hessian + PRIOR_ROWS * sums[n_bins - 1].hessian / n_rows);
    keys[bin] = key, is_present[bin] = own.hessian > 0.0 || own.rows > 0.0;
    __syncthreads();
    for (int other = 0; other < n_bins; other++) {
        if (!is_present[other]) continue;
        n_present++;
        rank += keys[other] < key || (keys[other] == key && other < bin);
    }
    if (is_present[bin]) order[rank] = bin, sums[rank] = own;
    __syncthreads();
    for (int i = 1; bin == 0 && i < n_present; i++) {
        sums[i].gradient += sums[i - 1].gradient;
        sums[i].hessian += sums[i - 1].hessian;
        sums[i].rows += sums[i - 1].rows;
    }
    __syncthreads();
    return n_present;
}

HELPER void write_threshold(int last, bool missing_left, i64* split) {
    split[LAST_BIN] = last;
    for (int word = 0; word < N_BINS / 64; word++) {
        int n_bits = least(greatest(last + 1 - 64 * word, 0), 64);
        split[MASK + word] = n_bits == 64 ? -1 : (i64)~(~0ull << n_bits);
    }
    if (!missing_left) split[MASK] &= ~1ll;
}

// Absent categories follow the heavier child.
HELPER void write_categories(
    const int* order, int n_present, int last, bool is_left_heavier, i64* split
) {
    for (int word = 0; word < N_BINS / 64; word++) split[MASK + word] = is_left_heavier ? -1 : 0;
    for (int i = 0; i < n_present; i++)
        if ((i <= last) != is_left_heavier)
            split[MASK + (order[i] >> 6)] ^= (i64)(1ull << (order[i] & 63));
}

// Writes the feature's best split, if it has one. All threads call this, each with its bin.
HELPER void search_feature(
    Cell cell, const i64* feature, i64 n_rows, const double* params, Bounds bounds, i64* split
) {
    __shared__ Sums sums[N_BINS];
    __shared__ i64 scores[N_BINS];
    __shared__ int order[N_BINS];
    int bin = threadIdx.x, n_bins = feature[BIN_COUNT];
    bool is_categorical = feature[IS_CATEGORICAL];
    RunningSum gradients = block_scan(cell.gradient), hessians = block_scan(cell.hessian);
    RunningSum rows = params[MIN_ROWS] > 1.0 ? block_scan(cell.rows) : RunningSum{0, 0};
    if (hessians.total == 0) return;
    sums[bin] = {(double)gradients.so_far, (double)hessians.so_far, (double)rows.so_far};
    __syncthreads();
    Sums totals = {(double)gradients.total, (double)hessians.total, (double)rows.total};
    Sums missing = is_categorical ? Sums{0.0, 0.0, 0.0} : sums[0];
    bool has_missing = missing.gradient != 0.0 || missing.hessian + missing.rows != 0.0;
    int start = !is_categorical;
    int stop = is_categorical ? order_categories(n_bins, n_rows, sums, order) - 1 : n_bins;

    double pull = shrink(totals.gradient, params[L1]);
    double node_score = is_bounded(bounds)
        ? find_step(totals, params, bounds).score
        : pull * pull / (totals.hessian + params[L2]);
    double to_beat = greatest(params[MIN_GAIN], fabs(node_score) * NOISE);
    for (int missing_left = 0; missing_left <= has_missing; missing_left++) {
        Sums own = sums[bin], left = missing_left ? own : own - missing, right = totals - left;
        bool is_cut = start <= bin && bin < stop;
        i64 score = is_cut ? score_cut(left, right, params, bounds, node_score) : 0;
        i64 best = block_max(greatest<i64>(score, 0));
        double gain = is_bounded(bounds) ? from_bits(best) : from_bits(best) - node_score;
        if (!(gain > to_beat)) continue;
        to_beat = gain, scores[bin] = score;
        if (block_min(score == best ? bin : N_BINS) != bin) continue;

        // Only the thread of the first best cut gets here.
        double a = find_step(left, params, bounds).size, b = find_step(right, params, bounds).size;
        split[GAIN] = to_bits(gain), split[FEATURE] = feature[FEATURE_ID];
        split[MID_STEP] = to_bits(0.5 * a + 0.5 * b);
        bool is_left_heavier = 2.0 * own.hessian >= totals.hessian;
        if (is_categorical) {
            write_categories(order, stop + 1, bin, is_left_heavier, split);
            continue;
        }
        // Bins with no rows here give equal cuts. The middle one leaves the widest margin.
        int last = bin;
        while (last + 1 < stop && scores[last + 1] == best
               && sums[last + 1].gradient == own.gradient) last++;
        last = last + 1 == n_bins ? last : (bin + last) / 2;
        write_threshold(last, has_missing ? missing_left : is_left_heavier, split);
    }
}

// Caches, subtracts, and searches the node and its sibling. `slots` is (pairs, 4, 3), and `splits`
// is (nodes, features, SPLIT_SIZE).
KERNEL search_pairs(
    const i64* built, i64 built_stride, i64* cache, i64 cache_stride, const i64* slots,
    const i64* n_rows, const u8* allowed, i64 allowed_stride, const double* bounds,
    const i64* features, i64 n_features, const double* params, i64* splits
) {
    i64 pair = blockIdx.x / (u32)n_features, position = blockIdx.x % (u32)n_features;
    const i64* feature = features + position * FEATURE_SIZE;
    slots += pair * 4 * 3;
    bool has_parent = slots[3 * PARENT] >= 0;
    Cell child = {0, 0, 0}, sibling = child;
    if (threadIdx.x < feature[BIN_COUNT]) {
        i64 at = feature[OFFSET] + threadIdx.x;
        child = read_cell(built + at, built_stride, slots + 3 * BUILT);
        write_cell(cache + at, cache_stride, slots + 3 * CACHED, child);
        if (has_parent) {
            sibling = read_cell(cache + at, cache_stride, slots + 3 * PARENT) - child;
            write_cell(cache + at, cache_stride, slots + 3 * SIBLING, sibling);
        }
    }
    for (int side = 0; side < 2; side++) {
        i64 node = 2 * pair + side;
        i64* split = splits + (node * n_features + position) * SPLIT_SIZE;
        if (threadIdx.x < SPLIT_SIZE) split[threadIdx.x] = 0;
        bool is_barred = allowed && !allowed[node * allowed_stride + feature[FEATURE_ID]];
        if (side > has_parent || n_rows[node] < 2 * params[MIN_ROWS] || is_barred) continue;
        Bounds own = {-infinity(), infinity(), (double)feature[DIRECTION]};
        if (bounds) own.low = bounds[2 * node], own.high = bounds[2 * node + 1];
        search_feature(side ? sibling : child, feature, n_rows[node], params, own, split);
    }
}

// Writes the record of the node `blockIdx.x`, as `partition_rows` takes it. The first feature wins
// a tie.
KERNEL pick_splits(const i64* splits, i64 n_features, i64* records) {
    splits += blockIdx.x * n_features * SPLIT_SIZE;
    i64 gain = 0, winner = 0;
    for (i64 j = threadIdx.x; j < n_features; j += THREADS)
        if (splits[j * SPLIT_SIZE + GAIN] > gain) gain = splits[j * SPLIT_SIZE + GAIN], winner = j;
    winner = block_min(block_max(gain) == gain ? winner : n_features);
    i64 field = (i64)threadIdx.x - SPLIT;
    if (field < SPLIT_SIZE)
        records[(i64)blockIdx.x * (SPLIT + SPLIT_SIZE) + threadIdx.x] =
            field < 0 ? 0 : splits[winner * SPLIT_SIZE + field];
}
