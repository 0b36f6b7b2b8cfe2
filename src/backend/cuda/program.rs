//! Takes CUDA source to running kernels: compiles it or finds it in the cache, loads and launches.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::time::Instant;

use cudarc::driver::sys::{CUclusterSchedulingPolicy, CUfunc_st};
use smallvec::SmallVec;

use super::driver::{CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig, CUmodule, Shared};
use super::gpu::{Gpu, raw};
use super::layout::GroupArguments;
use super::nvrtc::{Nvrtc, Source};
use super::toolkit::MAJOR_VERSIONS;
use super::tuning::Grid;
use super::{cache, layout};
use crate::device::CudaStream;
use crate::error::Result;

/// The files of one program. The first includes the others.
pub type Sources = &'static [Source];

/// Embeds files of `kernels/`.
macro_rules! sources {
    ($($name:literal),+ $(,)?) => {
        &[$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name)))),+]
    };
}
pub(in crate::backend) use sources;

pub type Kernel = Shared<CUfunc_st>;

/// Loaded code. It is never unloaded, since a graph may refer to it.
pub struct Program<'a> {
    gpu: &'a Gpu,
    module: CUmodule,
}

impl<'a> Program<'a> {
    pub fn load(gpu: &'a Gpu, sources: Sources, group_size: usize) -> Result<Self> {
        let target = Target { sources, architecture: gpu.properties.architecture, group_size };
        let code = target.cached_or_compiled(gpu.driver.version() / 1000)?;
        let (_entered, mut module) = (gpu.enter_for_setup()?, null_mut());
        // SAFETY: the code is a whole cubin.
        unsafe { gpu.driver.cuModuleLoadData(&mut module, code.as_ptr()) }
            .or_could_not("load the kernels")?;
        Ok(Self { gpu, module })
    }

    /// Looking a kernel up also loads it, where the driver would otherwise wait for its launch.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let _entered = self.gpu.enter_for_setup()?;
        let (mut function, symbol) = (null_mut(), CString::new(name).unwrap_or_default());
        // SAFETY: the pointers are valid.
        unsafe { self.gpu.driver.cuModuleGetFunction(&mut function, self.module, symbol.as_ptr()) }
            .or_could_not(format_args!("load the kernel {name}"))?;
        Ok(Shared(function))
    }
}

impl Gpu {
    /// # Safety
    /// `arguments` must be the kernel's second parameter, and what it points to must be valid. The
    /// context must have been entered.
    #[inline]
    pub(super) unsafe fn launch<T>(
        &self,
        kernel: &Kernel,
        grid: Grid,
        group: &GroupArguments,
        arguments: &T,
        stream: CudaStream,
    ) -> Result<()> {
        let parameters: [*const c_void; 2] =
            [group.as_ptr().cast(), (arguments as *const T).cast()];
        let mut attributes = SmallVec::<[_; 3]>::new();
        if self.launches_early {
            attributes.push(early_launch());
        }
        if grid.cluster > 1 {
            attributes.extend([clusters_of(grid.cluster), blocks_may_share_sms()]);
        }
        let configuration = CUlaunchConfig {
            gridDimX: grid.blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads as u32,
            blockDimY: grid.crews as u32,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: raw(stream),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: the caller vouches for the arguments, and the driver copies all of this.
        unsafe {
            self.driver.cuLaunchKernelEx(&configuration, kernel.0, parameters.as_ptr(), null_mut())
        }
        .or_could_not("launch a kernel")
    }
}

fn attribute(id: CUlaunchAttributeID) -> CUlaunchAttribute {
    // SAFETY: zeros are valid for it.
    CUlaunchAttribute { id, ..unsafe { std::mem::zeroed() } }
}

/// Lets a kernel start while the one before it is ending. `KERNEL` in `layout.cuh` does the waiting.
fn early_launch() -> CUlaunchAttribute {
    let mut early =
        attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    early.value.programmaticStreamSerializationAllowed = 1;
    early
}

fn clusters_of(blocks: usize) -> CUlaunchAttribute {
    let mut clusters = attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
    // SAFETY: the id says which member of the union counts.
    let size = unsafe { &mut clusters.value.clusterDim };
    (size.x, size.y, size.z) = (blocks as u32, 1, 1);
    clusters
}

/// By default a cluster does not start beside a kernel that holds half of the GPU's SMs, though
/// enough are free. On a shared GPU, that may be a peer's kernel that is waiting for this one.
fn blocks_may_share_sms() -> CUlaunchAttribute {
    let mut policy =
        attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE);
    policy.value.clusterSchedulingPolicyPreference =
        CUclusterSchedulingPolicy::CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING;
    policy
}

/// A program, and what it is compiled for.
pub struct Target {
    pub sources: Sources,
    pub architecture: u32,
    pub group_size: usize,
}

impl Target {
    fn options(&self) -> Vec<String> {
        // Fused multiply-adds would round differently from the host.
        let fixed = ["--std=c++17", "--fmad=false", "--device-as-default-execution-space"];
        let definitions = layout::definitions(self.group_size);
        (fixed.into_iter().map(String::from))
            .chain([format!("--gpu-architecture=sm_{}", self.architecture)])
            .chain(definitions.map(|(name, value)| format!("-D{name}={value}")))
            .collect()
    }

    fn entry(&self, cuda_major: i32) -> cache::Entry {
        let (options, major) = (self.options(), cuda_major.to_string());
        let texts = self.sources.iter().map(|source| source.1);
        cache::Entry::new(texts.chain(options.iter().chain([&major]).map(String::as_str)))
    }

    /// With a warm cache, NVRTC is not even loaded.
    fn cached_or_compiled(&self, newest_major: i32) -> Result<Vec<u8>> {
        let mut usable = MAJOR_VERSIONS.rev().filter(|&major| major <= newest_major);
        if let Some(code) = usable.find_map(|major| self.entry(major).read()) {
            return Ok(code);
        }
        let (code, stored) = self.compile(&Nvrtc::find(newest_major)?)?;
        stored.unwrap_or_else(|error| log::warn!("{error}"));
        Ok(code)
    }

    /// Gives the code, and whether it could be put into the cache.
    pub fn compile(&self, nvrtc: &Nvrtc) -> Result<(Vec<u8>, Result<()>)> {
        let started = Instant::now();
        let code = nvrtc.compile(self.sources[0], &self.sources[1..], &self.options())?;
        let Self { sources, architecture, group_size } = self;
        log::info!(
            "compiled {} for sm_{architecture} and {group_size} ranks in {:.1?}",
            sources[0].0,
            started.elapsed()
        );
        let stored = self.entry(nvrtc.version.0).write(&code).map_err(|cause| {
            failure!(System, "the kernels could not be cached ({cause}); set SYMM_MEM_CACHE_DIR to a private directory")
        });
        Ok((code, stored))
    }
}
