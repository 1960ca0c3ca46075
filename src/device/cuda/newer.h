/* What Tutti uses of newer drivers, for toolkits from 11.8 on whose headers lack it. The command shares it,
 * as a part of driver.h. */
#ifndef TUTTI_DEVICE_CUDA_NEWER_H
#define TUTTI_DEVICE_CUDA_NEWER_H

#include <cuda.h>

#if CUDA_VERSION < 12040
#define CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED ((CUdevice_attribute)128)
#define CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED ((CUdevice_attribute)132)
#define CU_DEVICE_ATTRIBUTE_MPS_ENABLED ((CUdevice_attribute)133)
#define CU_MEM_HANDLE_TYPE_FABRIC ((CUmemAllocationHandleType)8)
#endif

#if CUDA_VERSION < 12030
typedef struct {
    unsigned char data[64];
} CUmemFabricHandle;

typedef struct CUgraphEdgeData_st CUgraphEdgeData;
typedef CUresult (*PFN_cuStreamGetCaptureInfo_v12030)(CUstream, CUstreamCaptureStatus *, cuuint64_t *, CUgraph *,
                                                      const CUgraphNode **, const CUgraphEdgeData **, size_t *);
#endif

#if CUDA_VERSION < 12010
typedef struct {
    unsigned numDevices;
    size_t size;
    unsigned long long handleTypes, flags;
} CUmulticastObjectProp;

typedef enum { CU_MULTICAST_GRANULARITY_MINIMUM } CUmulticastGranularity_flags;
typedef CUresult (*PFN_cuMulticastGetGranularity_v12010)(size_t *, const CUmulticastObjectProp *,
                                                         CUmulticastGranularity_flags);
typedef CUresult (*PFN_cuMulticastCreate_v12010)(CUmemGenericAllocationHandle *, const CUmulticastObjectProp *);
typedef CUresult (*PFN_cuMulticastAddDevice_v12010)(CUmemGenericAllocationHandle, CUdevice);
typedef CUresult (*PFN_cuMulticastBindAddr_v12010)(CUmemGenericAllocationHandle, size_t, CUdeviceptr, size_t,
                                                   unsigned long long);
typedef CUresult (*PFN_cuMulticastUnbind_v12010)(CUmemGenericAllocationHandle, CUdevice, size_t, size_t);
#endif

#if CUDA_VERSION < 12000
typedef enum { CU_GET_PROC_ADDRESS_SUCCESS } CUdriverProcAddressQueryResult;
typedef CUresult (*PFN_cuGetProcAddress_v12000)(const char *, void **, int, cuuint64_t,
                                                CUdriverProcAddressQueryResult *);
typedef CUresult (*PFN_cuCtxGetId_v12000)(CUcontext, unsigned long long *);
typedef CUresult (*PFN_cuStreamGetId_v12000)(CUstream, unsigned long long *);
#endif

#endif
