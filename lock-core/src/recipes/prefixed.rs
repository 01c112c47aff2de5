use std::sync::Arc;

use async_trait::async_trait;

use crate::api::{DistributedLock, Guard, Request, Result, Status, name};

/// Puts a prefix before every name, so that two libraries or tenants on one client cannot collide.
///
/// Guards report the name that was asked for. The prefix counts towards a name's 512 bytes.
///
/// ```
/// # use lock_core::{DistributedLockExt, MemoryLock, Prefixed};
/// # #[tokio::main] async fn main() -> lock_core::Result<()> {
/// let locks = MemoryLock::new();
/// let guard = Prefixed::new(locks.clone(), "tenant-7/").lock("billing").await?;
/// assert_eq!(guard.name(), "billing");
/// assert!(locks.try_lock("tenant-7/billing").await?.is_none());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Prefixed {
    locks: Arc<dyn DistributedLock>,
    prefix: Arc<str>,
}

impl Prefixed {
    /// The locks of `locks` whose names start with `prefix`.
    pub fn new(locks: impl DistributedLock, prefix: impl AsRef<str>) -> Self {
        Self { locks: Arc::new(locks), prefix: prefix.as_ref().into() }
    }

    /// The name is checked first, or the prefix would make an empty one valid.
    fn full_name(&self, name: &str) -> Result<String> {
        name::validate(name)?;
        Ok(format!("{}{name}", self.prefix))
    }
}

#[async_trait]
impl DistributedLock for Prefixed {
    async fn acquire(&self, request: Request) -> Result<Guard> {
        let renamed = request.clone().with_name(self.full_name(request.name())?);
        Ok(self.locks.acquire(renamed).await?.with_name(request.name()))
    }

    async fn inspect(&self, name: &str) -> Result<Status> {
        self.locks.inspect(&self.full_name(name)?).await
    }

    async fn next_status(&self, name: &str, seen: Option<&Status>) -> Result<Status> {
        self.locks.next_status(&self.full_name(name)?, seen).await
    }
}
