/* An onnxruntime operator library with one operator: example.Twice, which doubles a float tensor.
   onnxruntime's wheels have no headers. Its C interface only ever grows at the end, so the few
   functions needed are taken from their fixed places in its table. */
#include <stddef.h>
#include <stdint.h>

enum {
  CREATE_DOMAIN = 26, ADD_OPERATOR = 27, ADD_DOMAIN = 28, DATA = 51, RANK = 61, DIMENSIONS = 62,
  SIZE = 64, SHAPE = 65, INPUT = 90, OUTPUT = 91, RELEASE_SHAPE = 99,
};
typedef void *Pointer;
static Pointer *api;
#define CALL(slot, ...) ((Pointer(*)(__VA_ARGS__))api[slot])

static void compute(Pointer kernel, Pointer context) {
  Pointer input, output, shape;
  float *source, *result;
  size_t rank, size;
  int64_t dimensions[16];
  CALL(INPUT, Pointer, size_t, Pointer)(context, 0, &input);
  CALL(SHAPE, Pointer, Pointer)(input, &shape);
  CALL(RANK, Pointer, Pointer)(shape, &rank);
  CALL(DIMENSIONS, Pointer, Pointer, size_t)(shape, dimensions, rank);
  CALL(SIZE, Pointer, Pointer)(shape, &size);
  CALL(RELEASE_SHAPE, Pointer)(shape);
  CALL(OUTPUT, Pointer, size_t, Pointer, size_t, Pointer)(context, 0, dimensions, rank, &output);
  CALL(DATA, Pointer, Pointer)(input, &source);
  CALL(DATA, Pointer, Pointer)(output, &result);
  for (size_t index = 0; index < size; index++) result[index] = 2 * source[index];
}

static Pointer create(Pointer operator, Pointer table, Pointer info) { return operator; }
static void destroy(Pointer kernel) {}
static const char *name(Pointer operator) { return "Twice"; }
static const char *provider(Pointer operator) { return NULL; }
static int float_type(Pointer operator, size_t index) { return 1; }
static int ordinary(Pointer operator, size_t index) { return 0; }
static size_t one(Pointer operator) { return 1; }

static struct {
  uint32_t version;
  Pointer functions[64];
} twice = {13, {create, name, provider, float_type, one, float_type, one, compute, destroy,
                ordinary, ordinary, ordinary}};

Pointer RegisterCustomOps(Pointer options, Pointer (**base)(uint32_t)) {
  Pointer domain;
  api = base[0](13);
  CALL(CREATE_DOMAIN, const char *, Pointer)("example", &domain);
  CALL(ADD_OPERATOR, Pointer, Pointer)(domain, &twice);
  return CALL(ADD_DOMAIN, Pointer, Pointer)(options, domain);
}
