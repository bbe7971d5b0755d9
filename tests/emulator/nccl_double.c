// A libnccl.so.2 for the real cupy to call. It has nccl.h's signatures, and passes each call on to nccl.py.
#include <stdint.h>
#include <stdlib.h>

typedef struct {
  char internal[128];
} UniqueId;
typedef void *Comm, *Stream;

int (*handler)(const char* name, const intptr_t* arguments);

#define I (intptr_t)
#define PASS(...) return handler(__func__, (intptr_t[8]){__VA_ARGS__})
#define UNUSED(name) \
  void name(void) { abort(); }

const char* ncclGetErrorString(int status) { return status == 2 ? "unhandled system error" : "made up"; }
int ncclGetVersion(int* version) { return *version = 22809, 0; }
int ncclGetUniqueId(UniqueId* id) { PASS(I id); }
int ncclCommInitRankConfig(Comm* comm, int size, UniqueId id, int rank, void* config) {
  PASS(I comm, size, I id.internal, rank);
}
int ncclCommGetAsyncError(Comm comm, int* error) { PASS(I comm, I error); }
int ncclCommAbort(Comm comm) { PASS(I comm); }
int ncclCommDestroy(Comm comm) { PASS(I comm); }
int ncclGroupStart(void) { PASS(0); }
int ncclGroupEnd(void) { PASS(0); }

int ncclAllReduce(const void* from, void* to, size_t count, int type, int op, Comm comm, Stream stream) {
  PASS(I from, I to, count, type, op, I comm, I stream);
}
int ncclAllGather(const void* from, void* to, size_t count, int type, Comm comm, Stream stream) {
  PASS(I from, I to, count, type, I comm, I stream);
}
int ncclSend(const void* from, size_t count, int type, int peer, Comm comm, Stream stream) {
  PASS(I from, count, type, peer, I comm, I stream);
}
int ncclRecv(void* to, size_t count, int type, int peer, Comm comm, Stream stream) {
  PASS(I to, count, type, peer, I comm, I stream);
}

UNUSED(ncclBcast)
UNUSED(ncclBroadcast)
UNUSED(ncclCommCount)
UNUSED(ncclCommCuDevice)
UNUSED(ncclCommInitAll)
UNUSED(ncclCommSplit)
UNUSED(ncclCommUserRank)
UNUSED(ncclReduce)
UNUSED(ncclReduceScatter)
