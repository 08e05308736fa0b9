# The releases that a build fetches where the system lacks a library, and how it fetches them.
set(TENSORLIFT_SOURCES "" CACHE PATH
    "Local copies of the pinned releases, each as NAME-VERSION.tar.gz or unpacked as NAME-VERSION")

# Each has a version, a URL, a SHA-256, and its package for apt-get, dnf, Homebrew and vcpkg.
set(pinned_zlib 1.3.1
    https://github.com/madler/zlib/releases/download/v1.3.1/zlib-1.3.1.tar.gz
    9a93b2b7dfdac77ceba5a558a580e74667dd6fede4585b91eefb60f03b72df23
    zlib1g-dev zlib-devel zlib zlib)
set(pinned_libdeflate 1.23
    https://github.com/ebiggers/libdeflate/archive/v1.23.tar.gz
    1ab18349b9fb0ce8a0ca4116bded725be7dcbfa709e19f6f983d99df1fb8b25f
    libdeflate-dev libdeflate-devel libdeflate libdeflate)
set(pinned_fmt 12.1.0
    https://github.com/fmtlib/fmt/archive/12.1.0.tar.gz
    ea7de4299689e12b6dddd392f9896f08fb0777ac7168897a244a6d6085043fea
    libfmt-dev fmt-devel fmt fmt)
set(pinned_json 3.11.3
    https://github.com/nlohmann/json/archive/v3.11.3.tar.gz
    0d8ef5af7f9794e3263480193c491549b2ba6cc74bb018906202ada498a79406
    nlohmann-json3-dev json-devel nlohmann-json nlohmann-json)
set(pinned_CLI11 2.6.2
    https://github.com/CLIUtils/CLI11/archive/v2.6.2.tar.gz
    c6ea6b2e5608b3ea8617999bd5f47420c71b2ebdb8dc4767c1034d1da5785711
    libcli11-dev cli11-devel cli11 cli11)
set(pinned_Vulkan-Headers 1.3.296.0
    https://github.com/KhronosGroup/Vulkan-Headers/archive/refs/tags/vulkan-sdk-1.3.296.0.tar.gz
    1e872a0be3890784bbe68dcd89b7e017fed77ba95820841848718c98bda6dc33
    libvulkan-dev vulkan-headers vulkan-headers vulkan-headers)

# Stops the build with `problem`, and the ways to get the library on this platform.
function(tensorlift_fail_without name problem)
  list(GET pinned_${name} 0 version)
  list(GET pinned_${name} 1 url)
  if(CMAKE_HOST_WIN32)
    list(GET pinned_${name} 6 package)
    set(install "`vcpkg install ${package}`, with CMAKE_TOOLCHAIN_FILE set to vcpkg's")
  elseif(CMAKE_HOST_APPLE)
    list(GET pinned_${name} 5 package)
    set(install "`brew install ${package}`")
  elseif(EXISTS /etc/debian_version)
    list(GET pinned_${name} 3 package)
    set(install "`apt-get install ${package}`")
  else()
    list(GET pinned_${name} 4 package)
    set(install "your system's package, such as `dnf install ${package}`")
  endif()
  set(install "Install it with ${install}. Or download")
  if(TENSORLIFT_LIBRARIES STREQUAL "pinned")
    set(install "Download")
  endif()
  message(FATAL_ERROR "tensorlift needs ${name}, and ${problem}.\n${install} ${url} as "
          "${name}-${version}.tar.gz, and set the environment variable TENSORLIFT_SOURCES to its "
          "folder. A wheel needs no build: see the README.")
endfunction()

# Sets `result` to a folder that holds the pinned release.
function(tensorlift_fetch name result)
  if(TENSORLIFT_LIBRARIES STREQUAL "system")
    tensorlift_fail_without(${name} "TENSORLIFT_LIBRARIES=system forbids fetching it")
  endif()
  list(GET pinned_${name} 0 version)
  list(GET pinned_${name} 1 url)
  list(GET pinned_${name} 2 wanted)
  if(NOT TENSORLIFT_SOURCES)
    set(TENSORLIFT_SOURCES "$ENV{TENSORLIFT_SOURCES}")
  endif()
  if(TENSORLIFT_SOURCES AND NOT (IS_ABSOLUTE "${TENSORLIFT_SOURCES}" AND
                                 IS_DIRECTORY "${TENSORLIFT_SOURCES}"))
    message(FATAL_ERROR "TENSORLIFT_SOURCES is not the absolute path of a folder: ${TENSORLIFT_SOURCES}")
  endif()
  file(TO_CMAKE_PATH "${TENSORLIFT_SOURCES}/${name}-${version}" local)
  if(TENSORLIFT_SOURCES AND IS_DIRECTORY ${local})
    set(${result} ${local} PARENT_SCOPE)
    return()
  endif()

  set(folder ${PROJECT_BINARY_DIR}/pinned/${name}-${version})
  set(${result} ${folder} PARENT_SCOPE)
  if(IS_DIRECTORY ${folder})
    return()
  endif()
  if(TENSORLIFT_SOURCES AND EXISTS ${local}.tar.gz)
    set(archive ${local}.tar.gz)
  else()
    set(archive ${folder}.tar.gz)
    message(STATUS "Fetching ${url}")
    file(DOWNLOAD ${url} ${archive} STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30)
    list(POP_FRONT status code reason)
    if(NOT code EQUAL 0)
      if(TENSORLIFT_SOURCES)
        string(APPEND reason ". There is no copy at ${local}.tar.gz")
      endif()
      tensorlift_fail_without(${name} "could not fetch it: ${reason}")
    endif()
  endif()
  file(SHA256 ${archive} found)
  if(NOT found STREQUAL wanted)
    tensorlift_fail_without(${name} "${archive} has the SHA-256 ${found}, not ${wanted}")
  endif()
  # Under its name in one step, so that an interrupted run leaves no half of it.
  file(REMOVE_RECURSE ${folder}.new)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${folder}.new)
  file(GLOB top ${folder}.new/*)
  file(RENAME ${top} ${folder})
endfunction()
