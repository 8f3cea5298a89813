// Runs CPU programs inside Python. They share one pool, and a call goes from NumPy arrays to kernels in C.
#include "context.c"
#include "cores.c"

// From Python's stable ABI, so that no Python headers are needed.
typedef struct object object;
typedef struct {
  const char *name;
  object *(*function)(object *self, object *const *arguments, long count);
  int flags;
  const char *doc;
} method;
enum { METH_FASTCALL = 0x80 };
extern char PyTuple_Type[], _Py_NoneStruct[];
object *PyCFunction_NewEx(const method *, object *self, object *module);
object *PyTuple_GetItem(object *, long), *PyBool_FromLong(long);
object *PyTuple_New(long);
int PyTuple_SetItem(object *, long, object *);
void Py_IncRef(const void *), Py_DecRef(object *);
long PyTuple_Size(object *);
void *PyLong_AsVoidPtr(object *), *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *);

// NumPy's PyArrayObject after the object header, which is part of its ABI.
typedef struct {
  char *data;
  int rank;
  const long *shape, *strides;
  const void *base, *dtype;
  int flags;
} array;
enum { C_CONTIGUOUS = 0x1, WRITEABLE = 0x400 };

enum { IDLE_CONTEXTS = 8 };

// Mirrored by _Binding in runners/native.py.
typedef struct {
  const acl_program *program;
  void *const *constants;
  object *models;  // a tuple with an array of the right shape and type for each input and output
  long threads, header_bytes;
  long brief;  // letting other Python threads run would cost a large share of a call
  object *(*empty)(int rank, const long *shape, const void *dtype, int fortran);  // NumPy's PyArray_Empty
  _Atomic(acl_context *) idle[IDLE_CONTEXTS];
} binding;

static acl_pool *pool;
static atomic_flag pool_busy = ATOMIC_FLAG_INIT;

// For the child of a fork, where the workers are gone.
void acl_forget_pool(void) {
  pool = NULL;
  atomic_flag_clear(&pool_busy);
}

// A caller that finds the pool in use works alone: the cores are taken anyway.
static acl_pool *take_pool(int threads) {
  if (threads == 1 || atomic_flag_test_and_set(&pool_busy)) return NULL;
  if (!pool && (pool = acl_zeros(sizeof *pool))) acl_choose_cores(pool);
  if (pool) acl_grow_pool(pool, threads);  // if that fails, fewer threads do the same work
  else atomic_flag_clear(&pool_busy);
  return pool;
}

static acl_context *take_context(binding *self) {
  acl_context *context = NULL;
  for (int i = 0; i < IDLE_CONTEXTS && !context; i++) context = atomic_exchange(&self->idle[i], NULL);
  if (!context) context = acl_new_context(self->program, self->constants, (int)self->threads);
  if (context) context->pool = take_pool(context->threads);
  return context;
}

static void return_context(binding *self, acl_context *context) {
  if (context->pool) atomic_flag_clear(&pool_busy);
  for (int i = 0; i < IDLE_CONTEXTS && context; i++) context = atomic_exchange(&self->idle[i], context);
  acl_free_context(context);
}

void acl_release(binding *self) {
  for (int i = 0; i < IDLE_CONTEXTS; i++) acl_free_context(self->idle[i]);
}

// Runs once, or with `seconds` takes one sample.
int acl_call(binding *self, void *const *io, long calls, double *seconds) {
  acl_context *context = take_context(self);
  if (!context) return ACL_NO_MEMORY;
  int status = acl_begin(context, io);
  if (!status) status = seconds ? acl_sample(context, calls, seconds) : acl_start_all(context);
  return_context(self, context);
  return status;
}

static const array *fields(const binding *self, const object *any) {
  return (const array *)((const char *)any + self->header_bytes);
}

static const void *type_of(const binding *self, const object *any) {
  return ((const void *const *)fields(self, any))[-1];
}

// Writes the data pointers of the arrays in `tuple` to io[first...], if each is just like its model.
static int gather(const binding *self, object *tuple, int first, int count, int flags, void **io) {
  if (type_of(self, tuple) != PyTuple_Type || PyTuple_Size(tuple) != count) return 0;
  for (int i = 0; i < count; i++) {
    const object *item = PyTuple_GetItem(tuple, i), *model = PyTuple_GetItem(self->models, first + i);
    if (type_of(self, item) != type_of(self, model)) return 0;
    const array *got = fields(self, item), *wanted = fields(self, model);
    if (got->dtype != wanted->dtype || got->rank != wanted->rank || (got->flags & flags) != flags) return 0;
    for (int axis = 0; axis < got->rank; axis++)
      if (got->shape[axis] != wanted->shape[axis]) return 0;
    io[first + i] = got->data;
  }
  return 1;
}

static int overlaps(const acl_program *program, void *const *io) {
  for (int i = program->inputs; i < program->inputs + program->outputs; i++)
    for (int j = 0; j < i; j++) {
      uintptr_t a = (uintptr_t)io[i], b = (uintptr_t)io[j];
      if (a < b + program->tensors[j].bytes && b < a + program->tensors[i].bytes) return 1;
    }
  return 0;
}

static int run_unlocked(binding *self, void *const *io) {
  if (self->brief) return acl_call(self, io, 0, NULL);
  void *thread = PyEval_SaveThread();
  int status = acl_call(self, io, 0, NULL);
  PyEval_RestoreThread(thread);
  return status;
}

static object *try_run(object *state, object *const *arguments, long count) {
  binding *self = PyLong_AsVoidPtr(PyTuple_GetItem(state, 0));
  const acl_program *program = self->program;
  void *io[program->inputs + program->outputs + 1];
  return PyBool_FromLong(
      count == 2 && gather(self, arguments[0], 0, program->inputs, C_CONTIGUOUS, io) &&
      gather(self, arguments[1], program->inputs, program->outputs, C_CONTIGUOUS | WRITEABLE, io) &&
      !overlaps(program, io) && !run_unlocked(self, io));
}

// Returns a tuple of new arrays for the outputs, and writes their data pointers to `io`.
static object *new_outputs(const binding *self, void **io) {
  object *outputs = PyTuple_New(self->program->outputs);
  for (int i = 0, at = self->program->inputs; outputs && i < self->program->outputs; i++, at++) {
    const array *model = fields(self, PyTuple_GetItem(self->models, at));
    Py_IncRef(model->dtype);  // `empty` takes this reference
    object *output = self->empty(model->rank, model->shape, model->dtype, 0);
    if (!output) return Py_DecRef(outputs), NULL;
    io[at] = fields(self, output)->data;
    PyTuple_SetItem(outputs, i, output);
  }
  return outputs;
}

static object *try_call(object *state, object *const *arguments, long count) {
  binding *self = PyLong_AsVoidPtr(PyTuple_GetItem(state, 0));
  void *io[self->program->inputs + self->program->outputs + 1];
  if (count == 1 && gather(self, arguments[0], 0, self->program->inputs, C_CONTIGUOUS, io)) {
    object *outputs = new_outputs(self, io);
    if (!outputs || !run_unlocked(self, io)) return outputs;
    Py_DecRef(outputs);
  }
  Py_IncRef(_Py_NoneStruct);
  return (object *)_Py_NoneStruct;
}

// Returns Runner.try_run, or try_call, as a built-in function. `state` is (the binding's address, what must
// outlive it).
object *acl_make_caller(object *state, int allocating) {
  static const method definitions[] = {{"try_run", try_run, METH_FASTCALL, NULL},
                                       {"try_call", try_call, METH_FASTCALL, NULL}};
  return PyCFunction_NewEx(&definitions[allocating], state, NULL);
}
