// The library's interface. The C++ sources include this file and cffi parses it, so it is plain C with no directives.
//
// An op is a function of its fixed arguments and of the number of rows in this step. It returns a Status.
// Activations are fp32 and row-major; strides count elements.

enum Status { STATUS_OK, STATUS_TIMED_OUT, STATUS_ABANDONED };
enum Activation { IDENTITY, SILU, GELU, GELU_TANH, RELU };

typedef int (*Op)(const void *args, int rows);
typedef struct { Op op; const void *args; } Call;

// Run calls in order, up to the first that fails.
int run_calls(const Call *calls, int num_calls, int rows);
void set_num_threads(int num_threads);
// How many output columns make one panel of a packed matrix.
int panel_width(void);

typedef struct { float *data; int64_t stride; } Rows;

// A weight matrix as [panel][depth][column of the panel] in 32-bit words. In bf16 a word holds two consecutive depths,
// the first in its low half. Panels are padded with zeros, and come in pairs.
// A gated matrix has a gate's columns in the first half of each panel and the columns it gates in the second.
typedef struct {
    const uint32_t *words;
    const float *bias;  // in the panels' column order, or null
    int width, depth, is_bf16, is_gated;
} Matrix;

// RMS norm, or layer norm if centred. No norm if weight is null.
typedef struct { const float *weight, *bias; float epsilon; int is_centred; } Norm;

// out (+)= activation(norm(x) @ matrix + bias)
typedef struct { Rows x, out; Matrix matrix; Norm norm; int activation, accumulate; } Linear;
int linear(const void *args, int rows);

// out (+)= the matrix's column for each id from first_id on. Rows whose id the matrix lacks are left alone.
typedef struct { const int32_t *ids; Rows out; Matrix matrix; int first_id, accumulate; } Lookup;
int lookup(const void *args, int rows);

typedef struct { const int32_t *indices; Rows x, out; int width; } TakeRows;
int take_rows(const void *args, int rows);

// out = [cos | sin](position * frequencies) * scale
typedef struct { const int32_t *positions; const float *frequencies; Rows out; int count; float scale; } Rotary;
int rotary(const void *args, int rows);

// Rotate the queries and keys of qkv in place, write keys and values to the cache, and attend.
// The cache is [page][kv head][keys | values] in 32-bit words. Keys are [dimension][token] and values are
// [token][dimension]; in bf16 a word holds two consecutive entries of the outer axis, as in a Matrix.
// Vector loads may run up to 64 bytes past the last page.
typedef struct {
    Rows qkv, out, rotation;  // rotation.data is null where the model has no rotary positions
    uint32_t *cache;
    const int32_t *positions, *table_starts, *page_tables;
    int num_heads, num_kv_heads, head_size, page_size, key_words, value_words, is_bf16;
    float scale;
} Attention;
int attention(const void *args, int rows);

// The layouts of draws and picks are those of the Python interface.
typedef struct { double temperature, top_k, top_p, min_p, uniform, num_alternatives; } Draw;
typedef struct { int32_t token_id; float logprob; } Pick;
// Fills picks[row][0] with the sampled token and what follows with the alternatives, for rows first, first + step, ...
typedef struct { Rows logits; const Draw *draws; Pick *picks; int picks_stride, vocabulary, first, step; } Sample;
int sample(const void *args, int rows);

// A barrier between processes. Its state is BARRIER_BYTES of shared memory, zero at first.
enum { BARRIER_BYTES = 256 };
typedef struct { void *state; int size; double timeout; } Barrier;
int barrier(const void *args, int rows);
// Make every present and future wait fail.
void abandon_barrier(const Barrier *barrier);
