//! One job's buffers on the card, and the launches of kernels on them.

use std::collections::HashMap;
use std::sync::mpsc;

use bytemuck::{Pod, Zeroable};
use pollster::FutureExt;
use wgpu::BufferUsages;

use super::card::{Card, Program};
use super::layout::{GROUP, Layout, THREADS_PER_ROW};
use crate::Error;
use crate::spanning::job::Job;

/// A kernel's arguments.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Launch {
    pub threads: u32,
    /// The item of the first thread, and how far on each next one's is.
    pub first: u32,
    pub stride: u32,
    /// How far the kernel has come, and how much further it may go.
    pub at: u32,
    pub fuel: u32,
    pub points: u32,
    pub dimensions: u32,
    pub leaves: u32,
    pub k: u32,
    pub wanted: u32,
    pub width: u32,
    pub batch: u32,
    pub split: u32,
    /// It is 0, but the driver's compiler cannot know.
    pub zero: u32,
}

/// What the kernels tell the host. The first two count from the last time that it asked.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Status {
    pub unfinished: u32,
    pub searchers: u32,
    cut_short: u32,
    pub edges: u32,
    largest: u32,
    resting: u32,
}

pub struct Launcher<'a> {
    pub card: &'a Card,
    pub job: &'a Job<'a>,
    pub layout: &'a Layout,
    buffers: HashMap<&'static str, wgpu::Buffer>,
    commands: wgpu::CommandEncoder,
}

impl<'a> Launcher<'a> {
    /// Takes all the memory that the job needs, filled with zeros, or says how much that is.
    pub fn new(card: &'a Card, job: &'a Job, layout: &'a Layout) -> Result<Self, Error> {
        let sizes = layout.buffers();
        let total: usize = sizes.iter().map(|&(_, bytes)| bytes).sum();
        let needs =
            format!("{} points in {}-D need {total} bytes", layout.points, layout.dimensions);
        let limits = card.device.limits();
        let most =
            limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(u32::MAX.into());
        let largest = sizes.iter().map(|&(_, bytes)| bytes as u64).max().unwrap_or(0);
        if largest > most {
            let cause =
                format!("{needs}, {largest} of them in one buffer, and a buffer holds {most}");
            return Err(card.failure(cause));
        }
        let scope = card.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let create = |(name, bytes)| (name, buffer(card, bytes, usage));
        let buffers = sizes.into_iter().map(create).collect();
        if scope.pop().block_on().is_some() {
            return Err(card.failure(format!("{needs}, which is more than is free")));
        }
        let commands = card.device.create_command_encoder(&Default::default());
        Ok(Self { card, job, layout, buffers, commands })
    }

    /// Takes effect before all that has not been waited for.
    pub fn write<T: Pod>(&self, name: &str, values: &[T]) {
        self.card.queue.write_buffer(&self.buffers[name], 0, bytemuck::cast_slice(values));
    }

    pub fn write_points<T: Pod>(&self, coordinates: &[T]) {
        let (first, more) = coordinates.split_at(self.layout.split());
        self.write("input", first);
        self.write("more_input", more);
    }

    pub fn clear(&mut self, name: &str) {
        self.commands.clear_buffer(&self.buffers[name], 0, None);
    }

    pub fn swap(&mut self, a: &str, b: &str) {
        if let [Some(a), Some(b)] = self.buffers.get_disjoint_mut([a, b]) {
            std::mem::swap(a, b);
        }
    }

    /// Queues a kernel on `launch.threads` threads.
    pub fn run(&mut self, program: &Program, kernel: &'static str, launch: Launch) {
        let threads = launch.threads as usize;
        let groups =
            [threads.min(THREADS_PER_ROW).div_ceil(GROUP), threads.div_ceil(THREADS_PER_ROW)];
        self.run_groups(program, kernel, launch, groups);
    }

    /// Queues a kernel on each level of the hierarchy, from the leaves up.
    pub fn run_levels(&mut self, program: &Program, kernel: &'static str) {
        for level in (0..=self.layout.leaves.ilog2()).rev() {
            let launch = Launch { threads: 1 << level, first: 1 << level, ..self.layout.launch() };
            self.run(program, kernel, launch);
        }
    }

    /// Runs a kernel until no thread has work left.
    pub fn finish(
        &mut self,
        program: &Program,
        kernel: &'static str,
        launch: Launch,
    ) -> Result<Status, Error> {
        loop {
            self.run(program, kernel, launch);
            let status = self.status()?;
            if status.unfinished == 0 {
                return Ok(status);
            }
        }
    }

    pub fn run_groups(
        &mut self,
        program: &Program,
        kernel: &'static str,
        launch: Launch,
        [x, y]: [usize; 2],
    ) {
        let (pipeline, names) = program.kernel(self.card, kernel);
        let entry = |(binding, name): &(u32, String)| wgpu::BindGroupEntry {
            binding: *binding,
            resource: self.buffers[name.as_str()].as_entire_binding(),
        };
        let bindings = self.card.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some(kernel),
            layout: &pipeline.get_bind_group_layout(0),
            entries: &names.iter().map(entry).collect::<Vec<_>>(),
        });
        let mut pass = self.commands.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &bindings, &[]);
        pass.set_immediates(0, bytemuck::bytes_of(&launch));
        pass.dispatch_workgroups(x as u32, y as u32, 1);
    }

    /// Waits for all that is queued.
    pub fn status(&mut self) -> Result<Status, Error> {
        let status: Status = self.read("status")?[0];
        let counts = std::mem::offset_of!(Status, cut_short) as u64;
        self.commands.clear_buffer(&self.buffers["status"], 0, Some(counts));
        match status.cut_short {
            0 => Ok(status),
            _ => Err(self
                .card
                .failure("the driver cut a loop short; there are too many columns for it")),
        }
    }

    /// Waits for all that is queued, and copies a buffer back.
    pub fn read<T: Pod>(&mut self, name: &str) -> Result<Vec<T>, Error> {
        self.job.go_on()?;
        let (card, source) = (self.card, &self.buffers[name]);
        let copy =
            buffer(card, source.size() as usize, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        self.commands.copy_buffer_to_buffer(source, 0, &copy, 0, source.size());
        let next = card.device.create_command_encoder(&Default::default());
        let commands = std::mem::replace(&mut self.commands, next).finish();
        card.check()?;
        card.queue.submit([commands]);
        let (sender, receiver) = mpsc::channel();
        copy.map_async(wgpu::MapMode::Read, .., move |result| drop(sender.send(result)));
        card.device
            .poll(wgpu::PollType::wait_indefinitely())
            .map_err(|error| card.failure(error))?;
        card.check()?;
        let mapped = receiver.recv().map_err(|error| card.failure(error))?;
        mapped.map_err(|error| card.failure(error))?;
        let bytes = copy.get_mapped_range(..).map_err(|error| card.failure(error))?;
        Ok(bytemuck::pod_collect_to_vec(&bytes[..]))
    }
}

impl Drop for Launcher<'_> {
    /// Gives the memory back now, and not at the next job.
    fn drop(&mut self) {
        self.buffers.values().for_each(wgpu::Buffer::destroy);
        // A card that fails here has already said so.
        let _ = self.card.device.poll(wgpu::PollType::Poll);
    }
}

fn buffer(card: &Card, bytes: usize, usage: BufferUsages) -> wgpu::Buffer {
    let size = bytes as u64;
    card.device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: false,
    })
}
