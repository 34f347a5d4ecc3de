// The library's interface. The C++ sources include this file and cffi parses it, so it is plain C with no directives.
//
// An op is a function of its fixed arguments and of the number of rows in this step. It returns a Status.
// Activations are fp32 and row-major; strides count elements.

enum Status { STATUS_OK, STATUS_TIMED_OUT, STATUS_ABANDONED };
enum ActivationKind { IDENTITY, SILU, GELU, GELU_TANH, RELU, SIGMOID, SCALED, SOFT_CAP, CLAMPED_SILU };

typedef int (*Op)(const void *args, int rows);
typedef struct { Op op; const void *args; } Call;

// Run calls in order, up to the first that fails.
int run_calls(const Call *calls, int num_calls, int rows);
void set_num_threads(int num_threads);
// A counter that rises with each task that a kernel's calling thread finishes.
long progress(void);
// How many output columns make one strip of a packed matrix.
int strip_width(void);

typedef struct { float *data; int64_t stride; } Rows;

enum CodeKind { NOT_QUANTIZED, CODE_INT8, CODE_E4M3, CODE_INT4, CODE_E2M1 };
enum ScaleType { SCALE_FLOAT16, SCALE_BFLOAT16, SCALE_FLOAT32 };

// A weight is (its code's value - its group's zero) * its group's scale * its column's factor.
// A strip is a run of groups. A group is [scales | zeros, if any | words of codes], each for all the strip's columns.
// The words are [depth][column], and hold four or eight consecutive depths from the low bits up. int8 codes are stored
// plus 128, and int4 codes plus 8. A group is padded to whole words. The last group ends at the first multiple of
// INPUT_BLOCK that holds it, if that is sooner. The last strip is padded to the full width.
enum { INPUT_BLOCK = 32 };
typedef struct {
    int code, group_size, scale_type, has_zeros;
    int64_t header_bytes, group_bytes, strip_bytes;  // The header is a group's scales and zeros.
    const float *factors;                            // in the strips' column order, or null
} Quantization;

// A weight matrix as [strip][depth][column of the strip] in 32-bit words. In bf16 a word holds two consecutive depths,
// the first in its low half. The last strip is padded with zeros, to half the width if that is enough.
// In a gated matrix, gate columns and up columns alternate in runs of a quarter of a strip.
// A quantised matrix has the layout above instead, and `is_bf16` says that the pool's dtype lets inputs be rounded.
typedef struct {
    const uint32_t *words;
    const float *bias;  // in the strips' column order, or null
    int width, depth, is_bf16, is_gated;
    Quantization quantization;
} Matrix;

// RMS norm, or layer norm if centred. No norm if weight is null.
typedef struct { const float *weight, *bias; float epsilon; int is_centred; } Norm;

typedef struct { int kind; float limit, slope; } Activation;

// out (+)= activation(norm(x) @ matrix + bias + addend). The addend may be null. It has all gates before all they gate.
typedef struct { Rows x, out, addend; Matrix matrix; Norm norm; Activation activation; int accumulate; } Linear;
int linear(const void *args, int rows);

// Each row's `count` experts, best first, and their weights. Both are [row][count].
typedef struct { int32_t *experts; float *weights; int count; } Routes;
typedef struct {
    Rows scores;
    Routes routes;
    const float *bias, *scales;  // for each expert, or null
    int num_experts, normalises, uses_sigmoid, num_groups, groups_per_token;
    float scale;
} Route;
int route(const void *args, int rows);

// A linear op for each route, with its expert's matrix. `out` has one row for each route. So has `x`, unless
// `shares_input` is set: then it has one for each token.
typedef struct { Linear base; const Matrix *matrices; Routes routes; int num_experts, shares_input; } ExpertLinear;
int expert_linear(const void *args, int rows);

// out += the weighted sum of each row's routes in x, taken in order.
typedef struct { Rows x, out; Routes routes; int width; } MixRoutes;
int mix_routes(const void *args, int rows);

// out += `count` columns of norm(x), from `first` on.
typedef struct { Rows x, out; Norm norm; int width, first, count; } AddNormalised;
int add_normalised(const void *args, int rows);

// out (+)= x * factor * activation(gate), in `width` columns of each head. The gate may be null.
typedef struct {
    Rows x, out, gate;
    int64_t x_head_stride, out_head_stride;
    int num_heads, width, has_one_gate, accumulate;
    float factor;
    Activation activation;
} Multiply;
int multiply(const void *args, int rows);

typedef struct { Rows x, out; int num_heads, head_size; } SumSquares;
int sum_squares(const void *args, int rows);

// RMS norm, in place, of `own_width` columns of a row of `width`, whose squares are the sum of those `columns`.
typedef struct { Rows x, squares; const int32_t *columns; Norm norm; int num_columns, own_width, width; } NormaliseShare;
int normalise_share(const void *args, int rows);

// out (+)= scale * the matrix's column for each id from first_id on. Rows whose id it lacks are left alone.
typedef struct { const int32_t *ids; Rows out; Matrix matrix; int first_id, accumulate; float scale; } Lookup;
int lookup(const void *args, int rows);

typedef struct { const int32_t *indices; Rows x, out; int width; } TakeRows;
int take_rows(const void *args, int rows);

// out = [cos | sin](position * frequencies) * scale. A row that `is_long` takes the second `count` frequencies.
typedef struct { const int32_t *positions, *is_long; const float *frequencies; Rows out; int count; float scale; } Rotary;
int rotary(const void *args, int rows);

// Normalise and rotate the queries and keys of qkv in place, write keys and values to the cache, and attend.
// The cache is [page][kv head][keys | values] in 32-bit words. Keys are [dimension][token] and values are
// [token][dimension]; in bf16 a word holds two consecutive entries of the outer axis, as in a Matrix.
// In int8 two bytes hold such a pair, and the keys follow a float scale for each token's key, then for each value.
// With a `latent`, qkv has only queries. A token's key is then stored once, laid out as values are, and its first
// `value_size` dimensions are its value. Those are normalised, and the rest are rotated.
// Vector loads may run up to 256 bytes past the last page.
typedef struct {
    Rows qkv, out, rotation, latent;
    uint32_t *cache;
    const int32_t *positions, *table_starts, *page_tables;
    Norm query_norm, key_norm, value_norm;
    const float *sinks;  // one logit for each head, which takes weight and adds no value; or null
    int num_heads, num_kv_heads, head_size, page_size, page_words, key_words, value_words, is_bf16, is_int8;
    int value_size, writes_cache;
    int num_frequencies, window;  // zero for no rotation, and for no window
    float scale, soft_cap;
} Attention;
int attention(const void *args, int rows);

// Gated DeltaNet. The layouts are those of the Python interface, and `states` has a row for each slot.
typedef struct {
    Rows inputs, rates, out, states, convolution;
    const int32_t *positions, *sources, *targets, *starts, *num_sequences;
    const float *decay_scales, *decay_biases;
    Norm norm;
    int num_value_heads, num_key_heads, key_size, value_size, convolution_width;
} DeltaNet;
int delta_net(const void *args, int rows);

// The layouts of draws and picks are those of the Python interface.
typedef struct {
    double temperature, top_k, top_p, min_p, uniform, num_alternatives, given_id, is_adjusted, is_processed;
} Draw;
typedef struct { int32_t token_id; float logprob; } Pick;
// For the rows that `rank` samples, put the token in picks[row][0] and the alternatives after it.
typedef struct {
    Rows logits, adjusted;
    const Draw *draws;
    const int32_t *sampling_ranks;
    Pick *picks;
    int picks_stride, vocabulary, rank;
} Sample;
int sample(const void *args, int rows);

// A barrier between processes. Its state is BARRIER_BYTES of shared memory, zero at first.
enum { BARRIER_BYTES = 256 };
typedef struct { void *state; int size; double timeout; } Barrier;
int barrier(const void *args, int rows);
// Make every present and future wait fail.
void abandon_barrier(const Barrier *barrier);
