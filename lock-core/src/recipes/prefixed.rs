use std::{sync::Arc, time::Duration};

use async_trait::async_trait;

use crate::api::{
    DistributedLock, Error, ErrorKind, Guard, LockAdmin, Request, Result, Status, Token, name,
};

/// Puts a prefix before every name, so that two libraries or tenants on one client cannot collide.
///
/// Guards report the name that was asked for. The prefix counts towards a name's 512 bytes. As a
/// [`LockAdmin`] it reaches only its own names, and cannot close the client that it shares.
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

    fn admin(&self) -> Result<&dyn LockAdmin> {
        let message =
            || format!("{:?} is no LockAdmin, or does not forward `as_admin`", self.locks);
        self.locks.as_admin().ok_or_else(|| Error::new(ErrorKind::Unsupported, message()))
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

    fn as_admin(&self) -> Option<&dyn LockAdmin> {
        self.locks.as_admin().and(Some(self))
    }
}

#[async_trait]
impl LockAdmin for Prefixed {
    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let names = self.admin()?.list(&format!("{}{prefix}", self.prefix)).await?;
        let own = names.iter().filter_map(|name| name.strip_prefix(&*self.prefix));
        Ok(own.filter(|name| !name.is_empty()).map(str::to_owned).collect())
    }

    async fn force_release(&self, name: &str, token: Token) -> Result<bool> {
        self.admin()?.force_release(&self.full_name(name)?, token).await
    }

    async fn extend(&self, name: &str, token: Token, keep_for: Duration) -> Result<bool> {
        self.admin()?.extend(&self.full_name(name)?, token, keep_for).await
    }

    async fn close(&self) -> Result<()> {
        let message = "a prefix shares its client with others; close the client itself";
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}
