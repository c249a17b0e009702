// The derivatives of the built-in losses, and their rounding to integers. `derivatives` is the
// (outputs, rows) gradients, followed by the hessians.

// A row's score with its offset. There are no offsets, one for all outputs, or one for each.
HELPER double read_score(
    const double* scores, const double* offsets, i64 n_offsets, i64 n_rows, i64 output, i64 row
) {
    double score = scores[output * n_rows + row];
    return n_offsets ? score + offsets[(n_offsets > 1) * output * n_rows + row] : score;
}

KERNEL softmax(
    const double* scores, const double* offsets, i64 n_offsets, i64 n_rows, i64 n_outputs,
    double* out
) {
    FOR_EACH(row, n_rows) {
        double top = -infinity(), total = 0.0;
        for (i64 k = 0; k < n_outputs; k++)
            top = greatest(top, read_score(scores, offsets, n_offsets, n_rows, k, row));
        for (i64 k = 0; k < n_outputs; k++) {
            double score = read_score(scores, offsets, n_offsets, n_rows, k, row);
            total += out[k * n_rows + row] = portable_exp(score - top);
        }
        for (i64 k = 0; k < n_outputs; k++) out[k * n_rows + row] /= total;
    }
}

// A `Formula`, for the output `blockIdx.y`. With several classes, the gradients come in as their
// softmax. `peaks` gets the bits of each output's largest gradient and hessian.
KERNEL differentiate(
    const double* scores, const double* offsets, i64 n_offsets, i64 n_rows, i64 kind,
    const double* parameters, const double* kink_widths, const double* labels, i64 n_labels,
    const double* weights, double* derivatives, u64* peaks
) {
    i64 output = blockIdx.y, label = output % n_labels, gradient_peak = 0, hessian_peak = 0;
    double parameter = parameters[output], width = kink_widths[label];
    double* gradients = derivatives + output * n_rows;
    double* hessians = gradients + gridDim.y * n_rows;
    FOR_EACH(row, n_rows) {
        double s = read_score(scores, offsets, n_offsets, n_rows, output, row);
        double y = labels[label * n_rows + row], g, h = 1.0;
        if (kind == HUBER) {
            g = least(greatest(s - y, -parameter), parameter);
        } else if (kind == PINBALL) {
            g = (s >= y ? 1.0 : 0.0) - parameter;
        } else if (kind == DEVIANCE) {
            double a = 1.0 - parameter, b = 2.0 - parameter;
            double pull = y * portable_exp(a * s), push = portable_exp(b * s);
            g = push - pull;
            h = (a == 0.0 ? POISSON_DAMPING : 1.0) * (b * push - a * pull);
        } else if (gridDim.y == 1) {
            double tail = portable_exp(-fabs(s)), likelier = 1.0 / (1.0 + tail);
            g = (s >= 0.0 ? likelier : tail * likelier) - y;
            h = tail * likelier * likelier;
        } else {
            double p = gradients[row];
            g = p - (y == output ? 1.0 : 0.0);
            h = parameter * p * (1.0 - p);
        }
        h = greatest(h, LEAST_HESSIAN);
        if (width != 0.0) g *= fabs(s - y) / (fabs(s - y) + width);
        if (weights) g *= weights[row], h *= weights[row];
        gradients[row] = g, hessians[row] = h;
        // A GPU's NaN keeps its sign through `fabs`, so the bit is cleared.
        gradient_peak = greatest(gradient_peak, to_bits(g) & 0x7FFFFFFFFFFFFFFF);
        hessian_peak = greatest(hessian_peak, to_bits(h) & 0x7FFFFFFFFFFFFFFF);
    }
    gradient_peak = block_max(gradient_peak);
    hessian_peak = block_max(hessian_peak);
    if (threadIdx.x == 0) {
        atomicMax(peaks + 2 * output, (u64)gradient_peak);
        atomicMax(peaks + 2 * output + 1, (u64)hessian_peak);
    }
}

// Rounds stochastically, and packs. Any `counts` get the gradients, in 256 buckets of 4 steps.
KERNEL pack(
    const double* gradients, const double* hessians, i64 n_rows, double gradient_scale,
    double hessian_scale, i64 key, i64 first_id, i64* packed, i64* counts
) {
    __shared__ u32 buckets[THREADS];
    buckets[threadIdx.x] = 0;
    __syncthreads();
    FOR_EACH(row, n_rows) {
        u32 noise = hash32(key, first_id + row);
        double low = ((double)(noise & 0xFFFF) - 32767.5) * 0x1p-16;
        double high = ((double)(noise >> 16) - 32767.5) * 0x1p-16;
        i64 gradient = round_to_int(gradients[row] * gradient_scale + low);
        packed[row] = gradient * TWO_TO_32 + round_to_int(hessians[row] * hessian_scale + high);
        if (counts) atomicAdd(buckets + ((gradient >> 2) & 255), 1u);
    }
    __syncthreads();
    if (counts) add_atomically(counts + threadIdx.x, buckets[threadIdx.x]);
}

// Rounds a row of `derivatives` to the nearest, for the channel `blockIdx.y`.
KERNEL round_precisely(
    const double* derivatives, i64 n_rows, const i64* sources, const double* scales, i64* precise
) {
    const double* values = derivatives + sources[blockIdx.y] * n_rows;
    double scale = scales[blockIdx.y];
    FOR_EACH(row, n_rows) precise[blockIdx.y * n_rows + row] = round_to_int(values[row] * scale);
}
