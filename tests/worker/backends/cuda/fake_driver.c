// Just enough of libcuda.so.1 to be asked what is here, and to print the launches that cupy passes on.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int setting(const char* name) { return atoi(getenv(name)); }

int cuInit(unsigned flags) { return setting("STATUS"); }
int cuDriverGetVersion(int* version) { return *version = setting("VERSION"), 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "Made-up GPU"), 0; }
int cuDeviceGetPCIBusId(char* bus, int size, int device) { return snprintf(bus, size, "0000:0%d:00.0", device), 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { return *bytes = (size_t)24 << 30, 0; }
int cuGetErrorName(int status, const char** name) { return *name = "CUDA_ERROR_MADE_UP", 0; }
int cuGetErrorString(int status, const char** text) { return *text = "made up", 0; }

// NVRTC 13 looks here for the driver's own cache of compilations.
int cuGetExportTable(const void** table, const void* id) { return 801; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const int card = device ? setting("CARD") : 90;
  return *value = attribute == 75 ? card / 10 : attribute == 76 ? card % 10 : -1, 0;
}

int cuModuleLoadData(void** module, const void* image) {
  return *module = "module", memcmp(image, "\177ELF", 4) ? 200 : 0;
}
int cuModuleGetFunction(void** function, void* module, const char* name) { return *function = strdup(name), 0; }

int cuFuncSetAttribute(void* function, int attribute, int value) {
  printf("%s attribute %d = %d\n", (char*)function, attribute, value);
  return 0;
}

int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                   unsigned z, unsigned shared, void* stream, void** arguments, void** extra) {
  printf("%s<<<(%u %u %u), (%u %u %u), %u, %p>>>", (char*)function, grid_x, grid_y, grid_z, x, y, z, shared, stream);
  if (strcmp(function, "add_norm") == 0) {
    printf(" x %p, weight %g, width %d, eps %g", *(void**)arguments[2], (*(float**)arguments[3])[1],
           *(int*)arguments[4], *(float*)arguments[5]);
  }
  printf("\n");
  return strcmp(function, "embed") == 0 || extra;
}

// And of NVML, to list a card's processes. On the card "host", their ids are those outside a container.
typedef struct {
  unsigned pid;
  unsigned long long bytes;
  unsigned instance, compute_instance;
} Process;

int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetHandleByUUID(const char* uuid, long* card) {
  *card = !strcmp(uuid, "GPU-own") ? 1 : !strcmp(uuid, "GPU-host") ? 2 : 0;
  return *card ? 0 : 6;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long card, unsigned* count, Process* processes) {
  processes[0] = (Process){getpid() + 1, 7ull << 30}, processes[1] = (Process){getpid() + 2 * (card == 2), 5ull << 30};
  return *count = 2, 0;
}
