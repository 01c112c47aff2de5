//! A whole backend on [`Store`], with its URL: `kv://host:port`.
//!
//! It takes Redis for a plain key-value store whose versions are no numbers, as S3's ETags are not.
//! Each key is a hash with the value and the time of its write, and a version is the value's SHA-1.
//! `tests/store_backend.rs` puts it through both suites.

use std::time::Duration;

use lock_core::{
    Error, ErrorKind, Result, async_trait,
    driver::{Backend, Driver, Engine, LockUrl},
    store::{Item, Store, StoreDriver},
};
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, aio::MultiplexedConnection, cmd};
use tokio::sync::Mutex;

/// Returns the value, its version, the time of its write and the time now, in microseconds.
const READ: &str = "
    local value, written = unpack(redis.call('HMGET', KEYS[1], 'value', 'written'))
    local now = redis.call('TIME')
    return value and { value, redis.sha1hex(value), written + 0, now[1] * 1e6 + now[2] }";

/// Takes the expected version and the value, each empty for none. Returns the new version.
const SWAP: &str = "
    local old, now = redis.call('HGET', KEYS[1], 'value'), redis.call('TIME')
    if (old and redis.sha1hex(old) or '') ~= ARGV[1] then return false end
    if ARGV[2] == '' then
      redis.call('DEL', KEYS[1])
    else
      redis.call('HSET', KEYS[1], 'value', ARGV[2], 'written', now[1] * 1e6 + now[2])
    end
    return redis.sha1hex(ARGV[2])";

/// A client of `kv://`. To choose it by URL, call `lock_any::register(KvBackend)`.
#[derive(Clone, Debug)]
pub struct KvLock(Engine);

lock_core::wrap_backend!(KvLock, KvBackend);

/// The backend of `kv://` URLs.
pub struct KvBackend;

impl Backend for KvBackend {
    fn schemes(&self) -> &[&str] {
        &["kv"]
    }

    fn default_port(&self, _scheme: &str) -> Option<u16> {
        Some(6379)
    }

    fn driver(&self, url: &LockUrl) -> Result<Box<dyn Driver>> {
        let ([host], [], None) = (url.hosts(), url.segments(), url.credentials()) else {
            return Err(Error::new(ErrorKind::InvalidInput, "it takes one host and nothing else"));
        };
        let client = Client::open((&*host.name, host.port)).map_err(failed)?;
        let new_store = move || Kv { client: client.clone(), connection: Mutex::default() };
        Ok(Box::new(StoreDriver::new(url.settings(), new_store)))
    }
}

struct Kv {
    client: Client,
    connection: Mutex<Option<MultiplexedConnection>>,
}

impl Kv {
    /// The connection is put back only after an answer, so a call that fails or is dropped for
    /// taking too long leaves the next to make a new one.
    async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        let mut slot = self.connection.lock().await;
        let mut connection = match slot.take() {
            Some(connection) => connection,
            None => {
                let config = AsyncConnectionConfig::new()
                    .set_response_timeout(None)
                    .set_connection_timeout(None);
                self.client
                    .get_multiplexed_async_connection_with_config(&config)
                    .await
                    .map_err(failed)?
            }
        };
        let answer = command.query_async(&mut connection).await.map_err(failed)?;
        *slot = Some(connection);
        Ok(answer)
    }

    async fn swap(&self, key: &str, expected: &str, value: &str) -> Result<Option<String>> {
        self.ask(cmd("EVAL").arg(SWAP).arg(1).arg(key).arg(expected).arg(value)).await
    }
}

/// `Unavailable` has the engine try again. Any other kind goes to the caller.
fn failed(error: redis::RedisError) -> Error {
    let is_refusal = error.code().is_some_and(|code| code != "LOADING");
    Error::from_cause(if is_refusal { ErrorKind::Other } else { ErrorKind::Unavailable }, error)
}

#[async_trait]
impl Store for Kv {
    async fn read(&self, key: &str) -> Result<Option<Item>> {
        let found: Option<(String, String, u64, u64)> =
            self.ask(cmd("EVAL").arg(READ).arg(1).arg(key)).await?;
        Ok(found.map(|(value, version, written, now)| {
            Item::new(value, version, Duration::from_micros(written), Duration::from_micros(now))
        }))
    }

    async fn write(
        &self,
        key: &str,
        value: &str,
        expected: Option<&str>,
    ) -> Result<Option<String>> {
        self.swap(key, expected.unwrap_or_default(), value).await
    }

    async fn delete(&self, key: &str, expected: &str) -> Result<bool> {
        Ok(self.swap(key, expected, "").await?.is_some())
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, Item)>> {
        let mut items = Vec::new();
        for key in self.ask::<Vec<String>>(cmd("KEYS").arg(format!("{prefix}*"))).await? {
            items.extend(self.read(&key).await?.map(|item| (key, item)));
        }
        Ok(items)
    }
}
