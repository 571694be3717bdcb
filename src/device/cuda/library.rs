//! NVIDIA's optional libraries, found at run time under their versioned names.

use std::ffi::OsString;

use libloading::Library;

use super::built::built;

/// What the libraries are called in one major release of CUDA.
pub struct Names {
    pub nccl_package: &'static str,
    pub cublas_package: &'static str,
    /// The release's own comes first.
    pub cublaslt_files: [&'static str; 3],
}

impl Names {
    /// A CUDA 12 build is for a driver that CUDA 13's libraries do not run on.
    pub fn for_this_build() -> Self {
        Self::for_cuda(built().ok().map(|kernels| kernels.nvcc_release.0))
    }

    fn for_cuda(major: Option<u32>) -> Self {
        match major {
            Some(12) => Self {
                nccl_package: "nvidia-nccl-cu12",
                cublas_package: "nvidia-cublas-cu12",
                cublaslt_files: ["libcublasLt.so.12", "libcublasLt.so.13", "libcublasLt.so"],
            },
            _ => Self {
                nccl_package: "nvidia-nccl-cu13",
                cublas_package: "nvidia-cublas",
                cublaslt_files: ["libcublasLt.so.13", "libcublasLt.so.12", "libcublasLt.so"],
            },
        }
    }
}

/// The file that the variable `setting` names, or else the first of `names` that loads. It is never unloaded.
pub fn open(setting: &str, names: &[&str]) -> Result<&'static Library, String> {
    let names = std::env::var_os(setting).map_or_else(|| names.iter().map(OsString::from).collect(), |path| vec![path]);
    // SAFETY: the initialisers of these libraries ask nothing of the caller.
    let library = names.iter().find_map(|name| unsafe { Library::new(name) }.ok());
    library.map(|library| &*Box::leak(Box::new(library))).ok_or_else(|| format!("{} does not load", names[0].display()))
}

/// Declares `Api`, a table of C functions. Its `resolve` gives the name of the first that a library lacks.
macro_rules! api {
    ($($name:ident: fn($($argument:ty),*) -> $output:ty;)*) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        struct Api {
            $($name: unsafe extern "C" fn($($argument),*) -> $output,)*
        }

        impl Api {
            fn resolve(library: &'static libloading::Library) -> Result<Self, &'static str> {
                // SAFETY: the signatures are those of the library's header, and it is never unloaded.
                Ok(Self { $($name: *unsafe { library.get(stringify!($name)) }.map_err(|_| stringify!($name))?,)* })
            }
        }
    };
}

pub(super) use api;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_asks_for_the_libraries_of_its_own_cuda() {
        for major in [12, 13] {
            let names = Names::for_cuda(Some(major));
            assert!(names.nccl_package.ends_with(&format!("-cu{major}")));
            assert!(names.cublaslt_files[0].ends_with(&format!(".so.{major}")));
            assert_eq!(names.cublas_package.ends_with("-cu12"), major == 12);
        }
    }
}
