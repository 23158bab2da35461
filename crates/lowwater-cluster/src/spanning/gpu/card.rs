//! Finds the graphics card, and keeps it and its compiled kernels for later calls.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pollster::FutureExt;
use wgpu::{DeviceType, Features, naga};

use crate::Error;

/// Chooses an adapter by part of its name.
const VARIABLE: &str = "LOWWATER_GPU";
const NEEDED: Features =
    Features::SHADER_F64.union(Features::SHADER_INT64).union(Features::IMMEDIATES);

pub struct Card {
    pub name: String,
    pub is_software: bool,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    wish: Option<String>,
    process: u32,
    /// The first thing that the driver complained of. After that, the card is opened anew.
    fault: Arc<Mutex<Option<String>>>,
    programs: Mutex<HashMap<String, Arc<Program>>>,
}

/// A compiled source, whose kernels go to the driver when they are first used.
pub struct Program {
    shader: wgpu::ShaderModule,
    /// For each kernel, the bindings and the names of the buffers that it uses.
    buffers: HashMap<String, Vec<(u32, String)>>,
    pipelines: Mutex<HashMap<&'static str, wgpu::ComputePipeline>>,
}

/// What decides whether an adapter will do.
pub struct Offer {
    pub name: String,
    pub kind: DeviceType,
    pub features: Features,
}

impl Card {
    pub fn shared() -> Result<Arc<Self>, Error> {
        static LAST: Mutex<Option<Arc<Card>>> = Mutex::new(None);
        let wish = std::env::var(VARIABLE).ok().filter(|wish| !wish.is_empty());
        let mut last = locked(&LAST);
        match &*last {
            Some(card) if card.process != std::process::id() => Err(Error::Gpu(
                "this process was forked from one that had used it; spawn the process instead"
                    .into(),
            )),
            Some(card) if card.wish == wish && card.check().is_ok() => Ok(card.clone()),
            _ => Ok(last.insert(Arc::new(Self::open(wish)?)).clone()),
        }
    }

    pub fn open(wish: Option<String>) -> Result<Self, Error> {
        let mut instance = wgpu::InstanceDescriptor::new_without_display_handle();
        instance.flags = wgpu::InstanceFlags::empty();
        // Without this, some drivers would spill into the host's memory and crawl.
        instance.memory_budget_thresholds.for_resource_creation = Some(100);
        let has_vulkan =
            wgpu::Instance::enabled_backend_features().contains(wgpu::Backends::VULKAN);
        let adapters = match has_vulkan {
            true => {
                wgpu::Instance::new(instance).enumerate_adapters(wgpu::Backends::VULKAN).block_on()
            }
            false => Vec::new(),
        };
        let offer = |adapter: &wgpu::Adapter| {
            let info = adapter.get_info();
            Offer { name: info.name, kind: info.device_type, features: adapter.features() }
        };
        let mut offers: Vec<Offer> = adapters.iter().map(offer).collect();
        let chosen = choose(&offers, wish.as_deref()).map_err(Error::Gpu)?;
        let (adapter, Offer { name, kind, .. }) = (&adapters[chosen], offers.swap_remove(chosen));
        let wanted = wgpu::DeviceDescriptor {
            required_features: NEEDED,
            required_limits: adapter.limits(),
            ..Default::default()
        };
        let opened = adapter.request_device(&wanted).block_on();
        let (device, queue) = opened.map_err(|error| Error::Gpu(format!("{name}: {error}")))?;
        let fault = Arc::new(Mutex::new(None));
        let (errors, losses) = (fault.clone(), fault.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            locked(&errors).get_or_insert(error.to_string());
        }));
        device.set_device_lost_callback(move |_, cause| {
            locked(&losses).get_or_insert(format!("the device was lost: {cause}"));
        });
        let (is_software, process) = (kind == DeviceType::Cpu, std::process::id());
        Ok(Self {
            name,
            is_software,
            device,
            queue,
            wish,
            process,
            fault,
            programs: Mutex::default(),
        })
    }

    pub fn failure(&self, cause: impl std::fmt::Display) -> Error {
        Error::Gpu(format!("{}: {cause}", self.name))
    }

    /// Fails if the driver has complained.
    pub fn check(&self) -> Result<(), Error> {
        locked(&self.fault).as_ref().map_or(Ok(()), |fault| Err(self.failure(fault)))
    }

    pub fn program(&self, source: String) -> Result<Arc<Program>, Error> {
        let mut programs = locked(&self.programs);
        if let Some(program) = programs.get(&source) {
            return Ok(program.clone());
        }
        let module = naga::front::wgsl::parse_str(&source);
        let module = module.map_err(|error| self.failure(error.emit_to_string(&source)))?;
        let mut validator =
            naga::valid::Validator::new(Default::default(), naga::valid::Capabilities::all());
        let info = validator.validate(&module);
        let info = info.map_err(|error| self.failure(error.emit_to_string(&source)))?;
        let buffers_of = |(index, kernel): (usize, &naga::EntryPoint)| {
            let all = module.global_variables.iter();
            let used = all.filter(|&(handle, _)| !info.get_entry_point(index)[handle].is_empty());
            let bound = used.filter_map(|(_, own)| Some((own.binding?.binding, own.name.clone()?)));
            (kernel.name.clone(), bound.collect())
        };
        let buffers = module.entry_points.iter().enumerate().map(buffers_of).collect();
        let shader = self.device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Naga(std::borrow::Cow::Owned(module)),
        });
        let program = Arc::new(Program { shader, buffers, pipelines: Mutex::default() });
        Ok(programs.entry(source).or_insert(program).clone())
    }
}

impl Program {
    pub fn kernel(
        &self,
        card: &Card,
        name: &'static str,
    ) -> (wgpu::ComputePipeline, &[(u32, String)]) {
        let compile = || {
            card.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(name),
                layout: None,
                module: &self.shader,
                entry_point: Some(name),
                compilation_options: Default::default(),
                cache: None,
            })
        };
        (locked(&self.pipelines).entry(name).or_insert_with(compile).clone(), &self.buffers[name])
    }
}

/// The index of the best adapter. One in software is taken only by name, since it is the CPU.
pub fn choose(offers: &[Offer], wish: Option<&str>) -> Result<usize, String> {
    let objection = |offer: &Offer| match wish {
        Some(wish) if !offer.name.to_lowercase().contains(&wish.to_lowercase()) => {
            Some(format!("does not match {VARIABLE}={wish}"))
        }
        _ if !offer.features.contains(NEEDED) => Some("has no 64-bit floats or integers".into()),
        None if offer.kind == DeviceType::Cpu => {
            Some(format!("runs on the CPU, and is used only if {VARIABLE} has part of its name"))
        }
        _ => None,
    };
    let usable = (0..offers.len()).filter(|&index| objection(&offers[index]).is_none());
    usable.min_by_key(|&index| offers[index].kind != DeviceType::DiscreteGpu).ok_or_else(|| {
        let explain = |offer| Some(format!("{} {}", (offer as &Offer).name, objection(offer)?));
        match offers {
            [] => "there is no Vulkan adapter; is the card's Vulkan driver installed?".into(),
            _ => offers.iter().filter_map(explain).collect::<Vec<_>>().join("; "),
        }
    })
}

/// Every value here is whole between any two statements.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
