/// Implements [`DistributedLock`](crate::DistributedLock) and [`LockAdmin`](crate::LockAdmin) for a
/// type declared as `struct MyLock(Engine);`.
#[macro_export]
macro_rules! wrap_engine {
    ($lock:ident) => {
        #[$crate::async_trait]
        impl $crate::DistributedLock for $lock {
            // Not `async`, which would box the future a second time.
            fn acquire<'a: 'b, 'b>(
                &'a self,
                request: $crate::Request,
            ) -> ::std::pin::Pin<
                Box<dyn ::std::future::Future<Output = $crate::Result<$crate::Guard>> + Send + 'b>,
            > {
                $crate::DistributedLock::acquire(&self.0, request)
            }

            async fn inspect(&self, name: &str) -> $crate::Result<$crate::Status> {
                $crate::DistributedLock::inspect(&self.0, name).await
            }

            async fn next_status(
                &self,
                name: &str,
                seen: ::std::option::Option<&$crate::Status>,
            ) -> $crate::Result<$crate::Status> {
                $crate::DistributedLock::next_status(&self.0, name, seen).await
            }

            fn as_admin(&self) -> ::std::option::Option<&dyn $crate::LockAdmin> {
                ::std::option::Option::Some(self)
            }
        }

        #[$crate::async_trait]
        impl $crate::LockAdmin for $lock {
            async fn list(&self, prefix: &str) -> $crate::Result<Vec<String>> {
                $crate::LockAdmin::list(&self.0, prefix).await
            }

            async fn force_release(
                &self,
                name: &str,
                token: $crate::Token,
            ) -> $crate::Result<bool> {
                $crate::LockAdmin::force_release(&self.0, name, token).await
            }

            async fn extend(
                &self,
                name: &str,
                token: $crate::Token,
                keep_for: ::std::time::Duration,
            ) -> $crate::Result<bool> {
                $crate::LockAdmin::extend(&self.0, name, token, keep_for).await
            }

            async fn close(&self) -> $crate::Result<()> {
                $crate::LockAdmin::close(&self.0).await
            }
        }
    };
}

/// As [`wrap_engine!`](crate::wrap_engine), and adds `connect` and `connect_with`, for the URLs of a
/// [`Backend`](crate::driver::Backend): `wrap_backend!(MyLock, MyBackend);`.
#[macro_export]
macro_rules! wrap_backend {
    ($lock:ident, $backend:expr) => {
        $crate::wrap_engine!($lock);

        impl $lock {
            /// Connects, and proves that the server answers. Fails with `Unavailable` within the
            /// request timeout if it does not. The client belongs to the current Tokio runtime.
            ///
            /// # Cancel safety
            ///
            /// If the future is dropped, a session that it had opened is closed or expires.
            pub async fn connect(url: &str) -> $crate::Result<Self> {
                Self::connect_with(url, $crate::Options::new()).await
            }

            /// As [`connect`](Self::connect), with `options` overriding the URL's settings.
            ///
            /// # Cancel safety
            ///
            /// If the future is dropped, a session that it had opened is closed or expires.
            pub async fn connect_with(url: &str, options: $crate::Options) -> $crate::Result<Self> {
                let backend = $backend;
                let (backend, url) = $crate::driver::parse_url(&[&backend], url, options)?;
                $crate::driver::Engine::connect_to(backend, &url).await.map(Self)
            }
        }
    };
}
