//! The kernels of one context. Each is loaded on first use, which may wait for the whole device.

use std::sync::OnceLock;

use super::burst::BurstKernel;
use super::driver::Context;
use super::kernel::Kernel;
use super::reduce::ReduceKernel;
use super::trigger::TriggerKernel;
use crate::{Error, Result};

pub(super) struct Kernels {
    context: Context,
    copy: OnceLock<Result<Kernel>>,
    burst: OnceLock<Result<BurstKernel>>,
    reduce: OnceLock<Result<ReduceKernel>>,
    trigger: OnceLock<Result<TriggerKernel>>,
}

impl Kernels {
    pub fn new(context: Context) -> Self {
        let (copy, burst, reduce, trigger) = Default::default();
        Self { context, copy, burst, reduce, trigger }
    }

    fn get<'a, K>(
        &self,
        kernel: &'a OnceLock<Result<K>>,
        load: fn(Context) -> Result<K>,
    ) -> Result<&'a K> {
        // The first load has waited for the device, so this is a cheap time for the second.
        let both = || load(self.context).inspect(|_| self.load_burst());
        kernel.get_or_init(both).as_ref().map_err(Error::clone)
    }

    pub fn copy(&self) -> Result<&Kernel> {
        self.get(&self.copy, Kernel::load)
    }

    pub fn reduce(&self) -> Result<&ReduceKernel> {
        self.get(&self.reduce, ReduceKernel::load)
    }

    pub fn trigger(&self) -> Result<&TriggerKernel> {
        self.get(&self.trigger, TriggerKernel::load)
    }

    /// `None` unless it has been loaded. No message is worth the wait of loading it.
    pub fn burst(&self) -> Option<&BurstKernel> {
        self.burst.get()?.as_ref().ok()
    }

    pub fn load_burst(&self) {
        self.burst.get_or_init(|| BurstKernel::load(self.context));
    }

    /// To be called before a stream is parked. Without a kernel, only the work that needs it fails.
    pub fn load_all(&self) {
        let _ = (self.copy(), self.reduce(), self.trigger());
    }
}
